package dtype

import (
	"math"
	"os"
	"regexp"
	"strings"
	"testing"
)

func all() (types []DType) {
	for d := Bool; int(d) < len(table); d++ {
		types = append(types, d)
	}
	return types
}

func TestEachTypeIsFoundByItsNameAndCode(t *testing.T) {
	for _, d := range all() {
		if byName, byCode := FromName(d.String()), FromTorchCode(d.TorchCode()); byName != d || byCode != d {
			t.Errorf("%v is found as %v by its name, and as %v by its code", d, byName, byCode)
		}
	}
}

func TestWhatXLALacksIsInvalid(t *testing.T) {
	const complexHalf, quantisedInt8 = 8, 12
	for _, code := range []int{-1, complexHalf, quantisedInt8, 1000} {
		if d := FromTorchCode(code); d != Invalid {
			t.Errorf("the code %d gave %v", code, d)
		}
	}
	if d := FromName("f128"); d != Invalid {
		t.Errorf("f128 gave %v", d)
	}
}

func TestTheLargestFloatFillsItsSignificand(t *testing.T) {
	for _, d := range all() {
		fraction, _ := math.Frexp(d.LargestFloat())
		want := 1 - math.Ldexp(1, -d.SignificandBits())
		if d == Float8E4M3FN {
			// Its full significand stands for NaN.
			want = 1 - math.Ldexp(2, -d.SignificandBits())
		}
		if fraction != want || d.IsFloat() != (d.SignificandBits() > 0) {
			t.Errorf("%v has %d bits, and its largest value is %v", d, d.SignificandBits(), d.LargestFloat())
		}
	}
}

// The table holds PJRT's codes as numbers, so that this package needs no cgo. They are checked here instead.
func TestPJRTCodesAreThoseOfTheHeader(t *testing.T) {
	header, err := os.ReadFile("../pjrt/include/pjrt_c_api.h")
	if err != nil {
		t.Fatal(err)
	}
	enum := regexp.MustCompile(`(?m)^ *PJRT_Buffer_Type_(\w+),`).FindAllStringSubmatch(string(header), -1)
	spelling := strings.NewReplacer("complex<f32>", "C64", "complex<f64>", "C128", "i16", "S16", "i1", "PRED", "ui", "U", "i", "S")
	for _, d := range all() {
		if got, want := enum[d.PJRTCode()][1], strings.ToUpper(spelling.Replace(d.String())); got != want {
			t.Errorf("%v has the code of %s, not of %s", d, got, want)
		}
	}
}
