module torchtpu-go

go 1.24.0

require (
	github.com/hashicorp/golang-lru/v2 v2.0.7
	google.golang.org/protobuf v1.36.12
)

require golang.org/x/sync v0.17.0

require github.com/dustin/go-humanize v1.1.0

require (
	github.com/agnivade/levenshtein v1.2.2
	golang.org/x/term v0.36.0
)

require (
	github.com/KimMachineGun/automemlimit v0.7.5 // indirect
	github.com/pbnjay/memory v0.0.0-20210728143218-7b4eea64cf58 // indirect
	golang.org/x/sys v0.37.0 // indirect
)
