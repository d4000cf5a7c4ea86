package plan

import (
	"math"
	"testing"

	"torchtpu-go/internal/tpus"
)

var llama8B = Server{
	Weights: 6_979_321_856, HeadWeights: 525_336_576, OtherWeights: 525_602_816, Layers: 32, Width: 4096, Heads: 32, KeyHeads: 8, HeadWidth: 128,
	WeightSize: 2, CacheSize: 2, PromptTokens: 1024, AnswerTokens: 1024, MostRequests: 256,
}

func served(s Server, name string) servingPlan {
	slice, _ := tpus.Parse(name)
	return s.best(slice)
}

func TestTheCacheTakesWhatTheWeightsLeave(t *testing.T) {
	// A token takes 128 KiB, so a request takes 256 MiB, of the 13.8 GiB that are left.
	if p := served(llama8B, "v6e-1"); p.RequestsThatFit != 55 || p.Requests != 55 || p.BoundBy != "memory" {
		t.Errorf("the plan is %+v", p)
	}
	inBytes := llama8B
	inBytes.WeightSize = 1
	if served(llama8B, "v5e-1").Fits || !served(inBytes, "v5e-1").Fits || served(llama8B, "v5e-4").Ranks == 1 {
		t.Error("a v5e holds the model only in bytes, or in parts")
	}
}

func TestOneRequestTakesAboutAsLongAsReadingTheWeights(t *testing.T) {
	alone := llama8B
	alone.MostRequests = 1
	if seconds := served(alone, "v6e-1").StepSeconds; math.Abs(seconds/(15e9/1.64e12/0.85)-1) > 0.03 {
		t.Errorf("a step takes %v s", seconds)
	}
}
