module torchtpu-go

go 1.24

require (
	github.com/hashicorp/golang-lru/v2 v2.0.7
	google.golang.org/protobuf v1.36.12
)
