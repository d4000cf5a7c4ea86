// Package backendtest runs functions on the CPU plugin, for the tests of other packages.
package backendtest

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"sync"
	"testing"

	"torchtpu-go/internal/hlo"
	"torchtpu-go/internal/host"
	"torchtpu-go/internal/pjrt"
	"torchtpu-go/internal/target/cpu"
)

// Host returns a host whose CPU plugin is the one at the path in TORCH_TPU_BACKEND.
func Host(t testing.TB) host.Host {
	path := os.Getenv("TORCH_TPU_BACKEND")
	if _, err := os.Stat(path); err != nil {
		t.Fatal("set TORCH_TPU_BACKEND to the path of the CPU plugin, as `make test-go` does")
	}
	return host.Host{Plugins: map[string]string{"cpu": path}}
}

// Must fails the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

var shared struct {
	sync.Once
	client *pjrt.Client
}

// Client returns a client that all tests of a package share.
func Client(t testing.TB) *pjrt.Client {
	shared.Do(func() {
		plugin, err := Host(t).LoadPlugin("cpu")
		Must(t, err)
		shared.client, err = plugin.NewClient(nil, nil)
		Must(t, err)
	})
	return shared.client
}

// Array is a row-major array on the host.
type Array struct {
	Dims   []int
	Values []float32
}

// Random returns normal draws that depend only on the seed.
func Random(seed uint64, dims ...int) Array {
	source, a := rand.New(rand.NewPCG(seed, 0)), Array{dims, make([]float32, hlo.Product(dims))}
	for i := range a.Values {
		a.Values[i] = float32(source.NormFloat64())
	}
	return a
}

// Resized crops the array, or extends it with NaN, at the end of each dimension.
func (a Array) Resized(dims []int) Array {
	resized := Array{dims, make([]float32, hlo.Product(dims))}
	for i := range resized.Values {
		at, stride, rest, inside := 0, 1, i, true
		for d := range slices.Backward(dims) {
			inside = inside && rest%dims[d] < a.Dims[d]
			at, stride, rest = at+rest%dims[d]*stride, stride*a.Dims[d], rest/dims[d]
		}
		resized.Values[i] = float32(math.NaN())
		if inside {
			resized.Values[i] = a.Values[at]
		}
	}
	return resized
}

// Bytes returns numbers as a device holds them.
func Bytes[T int32 | float32](numbers []T) []byte {
	data, _ := binary.Append(nil, binary.LittleEndian, numbers)
	return data
}

// Floats undoes Bytes.
func Floats(data []byte) []float32 {
	numbers := make([]float32, len(data)/4)
	_, _ = binary.Decode(data, binary.LittleEndian, numbers)
	return numbers
}

// RequireClose fails the test unless two arrays agree to float32 rounding.
func RequireClose(t testing.TB, got, want Array) {
	t.Helper()
	if !slices.Equal(got.Dims, want.Dims) {
		t.Fatalf("got the shape %v, want %v", got.Dims, want.Dims)
	}
	for i, value := range want.Values {
		if !(math.Abs(float64(got.Values[i]-value)) <= 1e-4*(1+math.Abs(float64(value)))) {
			t.Fatalf("element %d is %v, want %v", i, got.Values[i], value)
		}
	}
}

// Compile compiles a function whose results are Float32, and returns what runs it.
func Compile(t testing.TB, f *hlo.Func) func(args ...[]byte) []Array {
	client := Client(t)
	text, err := f.Module(nil)
	Must(t, err)
	executable, err := client.Compile(text, len(f.Results()), pjrt.CompileOptions{Flags: cpu.Target.Flags})
	Must(t, err)
	t.Cleanup(executable.Destroy)
	return func(args ...[]byte) (results []Array) {
		inputs := make([]pjrt.Buffer, len(args))
		for i, param := range f.Params() {
			inputs[i], err = client.Devices[0].Upload(args[i], param.DType.String(), param.Dims)
			Must(t, err)
			defer inputs[i].Destroy()
		}
		outputs, done, err := executable.Execute(client.Devices[0], inputs)
		Must(t, err)
		Must(t, done.Await())
		for i, result := range f.Results() {
			data := make([]byte, result.Bytes())
			Must(t, outputs[i].Download(data, len(result.Dims)))
			outputs[i].Destroy()
			results = append(results, Array{result.Dims, Floats(data)})
		}
		return results
	}
}

// CompilePadded compiles one function for the sizes that differ between two others, up to the next
// multiple of 16. What it returns computes any function of that structure, with NaN in all the padding.
func CompilePadded(t testing.TB, one, other *hlo.Func) func(exact *hlo.Func, inputs ...Array) []Array {
	buckets, firsts := Buckets(one, other)
	padded, refusal := hlo.Pad(one, buckets)
	if refusal != nil {
		t.Fatal(refusal)
	}
	run := Compile(t, padded.Func)
	return func(exact *hlo.Func, inputs ...Array) []Array {
		extents := exact.Extents().Values
		if !reflect.DeepEqual(exact.Structure(), one.Structure()) || !padded.Serves(extents) {
			t.Fatal("the padded function does not serve this one")
		}
		var sizes []int32
		for _, i := range firsts {
			sizes = append(sizes, int32(extents[i]))
		}
		var args [][]byte
		for i, input := range inputs {
			args = append(args, Bytes(input.Resized(padded.Func.Params()[i].Dims).Values))
		}
		results := run(append(args, Bytes(sizes))...)
		for i, result := range exact.Results() {
			results[i] = results[i].Resized(result.Dims)
		}
		return results
	}
}

// Buckets varies the extents that differ between two functions. It also returns an extent of each variable.
func Buckets(one, other *hlo.Func) (buckets hlo.Buckets, firsts []int) {
	a, b := one.Extents().Values, other.Extents().Values
	for i := range a {
		variable := slices.IndexFunc(firsts, func(first int) bool { return a[first] == a[i] && b[first] == b[i] })
		if a[i] == b[i] {
			variable = hlo.Fixed
		} else if variable < 0 {
			variable, firsts = len(firsts), append(firsts, i)
			buckets.Limits = append(buckets.Limits, (max(a[i], b[i])+15)/16*16)
		}
		buckets.Variables = append(buckets.Variables, variable)
	}
	return buckets, firsts
}
