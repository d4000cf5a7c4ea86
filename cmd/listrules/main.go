// Command listrules prints the ATen names that Go rules serve. The build stores the list, so that
// the shim can register its kernel without starting Go.
package main

import (
	"fmt"
	"strings"

	"torchtpu-go/internal/aten"
	_ "torchtpu-go/internal/aten/rules"
)

func main() { fmt.Println(strings.Join(aten.ServedNames(), "\n")) }
