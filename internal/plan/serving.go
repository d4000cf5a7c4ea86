package plan

import (
	"encoding/json"
	"fmt"
	"math"
	"strings"

	"torchtpu-go/internal/cost"
	"torchtpu-go/internal/target/tpu"
	"torchtpu-go/internal/tpus"
)

// Server describes a language model, and the requests that it is to serve.
type Server struct {
	Model string `json:"model"`
	// Weights counts those of the linear layers within the layers, and ExpertWeights those of all experts. A token takes
	// ActiveExperts of those. HeadWeights counts those that give the logits, and OtherWeights the rest.
	Weights       int     `json:"weights"`
	ExpertWeights int     `json:"expert_weights"`
	ActiveExperts float64 `json:"active_experts"`
	HeadWeights   int     `json:"head_weights"`
	OtherWeights  int     `json:"other_weights"`

	Layers    int `json:"layers"`
	Width     int `json:"width"`
	Heads     int `json:"heads"`
	KeyHeads  int `json:"key_heads"`
	HeadWidth int `json:"head_width"`

	// These are the bytes of an element of Weights, and of the cache. All else is in bfloat16.
	WeightSize int `json:"weight_size"`
	CacheSize  int `json:"cache_size"`

	PromptTokens int `json:"prompt_tokens"`
	AnswerTokens int `json:"answer_tokens"`
	MostRequests int `json:"most_requests"`
}

// This is vLLM's default share of a device's memory for weights and the cache, and the tokens in one of its pages.
const servedShare, pageSlots = 0.92, 16

// servingPlan is for a whole slice, except where it says otherwise.
type servingPlan struct {
	TPU  string `json:"tpu"`
	Fits bool   `json:"fits"`
	// The slice runs this many servers, each on Ranks devices.
	Servers int `json:"servers"`
	Ranks   int `json:"tensor_parallel_size"`
	// These two are for each device.
	WeightBytes int `json:"weight_bytes"`
	CacheBytes  int `json:"cache_bytes"`

	CacheTokens     int     `json:"cache_tokens"`
	RequestsThatFit int     `json:"requests_that_fit"`
	Requests        int     `json:"requests"`
	StepSeconds     float64 `json:"step_seconds"`
	BoundBy         string  `json:"bound_by"`
	TokensPerSecond float64 `json:"tokens_per_second"`
	// Dollars is for a million tokens of answers, with their prompts. It is zero if no price was given.
	Dollars float64 `json:"dollars_per_million_tokens"`
}

// on plans for a server that is always full. Each step then gives every request a token, and takes in prompts as fast as
// requests end.
func (s Server) on(slice tpus.Slice, ranks int) servingPlan {
	p := servingPlan{TPU: slice.String(), Servers: slice.Ranks() / ranks, Ranks: ranks}
	p.WeightBytes = (s.Weights*s.WeightSize + 2*(s.ExpertWeights+s.HeadWeights+s.OtherWeights)) / ranks
	p.CacheBytes = max(int(servedShare*float64(slice.Memory))-p.WeightBytes, 0)
	page := tpu.PageShape(max(s.KeyHeads/ranks, 1), s.HeadWidth, s.CacheSize)
	tokenBytes := s.Layers * 2 * page[0] * page[1] * s.CacheSize
	pages := p.CacheBytes / tokenBytes / pageSlots
	fit := pages / ((s.PromptTokens + s.AnswerTokens + pageSlots - 1) / pageSlots)
	if p.Fits = fit > 0; !p.Fits {
		return p
	}
	prompt, answer, requests := float64(s.PromptTokens), float64(s.AnswerTokens), float64(min(fit, s.MostRequests))
	tokens, held, share := requests*(1+prompt/answer), prompt+answer/2, 1/float64(ranks)
	expertsRead := 1 - math.Pow(1-s.ActiveExperts, tokens)
	seconds := cost.ServedStep{
		Ranks: ranks, AllReduces: 2 * s.Layers, ReducedBytes: 2 * tokens * float64(s.Width),
		WeightBytes:    share * (float64(s.Weights*s.WeightSize+2*s.HeadWeights) + 2*expertsRead*float64(s.ExpertWeights)),
		MatMulFLOPs:    2 * share * (tokens*(float64(s.Weights)+s.ActiveExperts*float64(s.ExpertWeights)) + requests*float64(s.HeadWeights)),
		CacheBytes:     requests * held * float64(tokenBytes),
		AttentionFLOPs: 4 * share * float64(s.Layers*s.Heads*page[1]) * (requests*held + (tokens-requests)*prompt/2),
	}.On(slice)
	p.CacheTokens, p.RequestsThatFit, p.Requests = p.Servers*pages*pageSlots, p.Servers*fit, p.Servers*int(requests)
	p.StepSeconds, p.TokensPerSecond = seconds.Total(), float64(p.Requests)/seconds.Total()
	switch max(seconds.Compute, seconds.Memory, seconds.Links) {
	case seconds.Compute:
		p.BoundBy = "compute"
	case seconds.Memory:
		p.BoundBy = "memory"
	default:
		p.BoundBy = "links"
	}
	return p
}

// best divides a slice into the servers that give the most tokens. If none fits, it is the largest.
func (s Server) best(slice tpus.Slice) (best servingPlan) {
	for ranks := 1; ranks <= slice.Ranks(); ranks++ {
		divides := slice.Ranks()%ranks == 0 && s.Heads%ranks == 0 && (s.KeyHeads%ranks == 0 || ranks%s.KeyHeads == 0)
		if !divides {
			continue
		}
		if p := s.on(slice, ranks); !best.Fits || p.TokensPerSecond > best.TokensPerSecond {
			best = p
		}
	}
	return best
}

func (p servingPlan) text() string {
	if !p.Fits {
		return fmt.Sprintf("%s\n  It does not fit: on %d devices, each has %s of weights, which leaves no room for one request.\n", p.TPU, p.Ranks, size(p.WeightBytes))
	}
	text := fmt.Sprintf("%s, as %d server(s) with --tensor-parallel-size=%d\n", p.TPU, p.Servers, p.Ranks) +
		fmt.Sprintf("  Memory      %s of weights and %s of cache on each device\n", size(p.WeightBytes), size(p.CacheBytes)) +
		fmt.Sprintf("  Requests    %d fit at once in a cache of %d tokens, and %d are served at a time\n", p.RequestsThatFit, p.CacheTokens, p.Requests) +
		fmt.Sprintf("  Speed       at most %.0f tokens of answers a second, and %s for each token of a request, bound by %s\n", p.TokensPerSecond, duration(p.StepSeconds), p.BoundBy)
	if p.Dollars > 0 {
		text += fmt.Sprintf("  Cost        at least %s for a million tokens of answers, with their prompts\n", dollars(p.Dollars))
	}
	return text
}

// PresentServer plans a server on each of the request's slices.
func (r Request) PresentServer(s Server) (presented Presentation, err error) {
	var plans []servingPlan
	texts := []string{fmt.Sprintf("Serving %s, with prompts of %d tokens and answers of %d. These are estimates that leave out the host, and no chip has checked them.\n", s.Model, s.PromptTokens, s.AnswerTokens)}
	for _, candidate := range r.Candidates {
		slice, err := tpus.Parse(candidate.Topology)
		if err != nil {
			return presented, err
		}
		p := s.best(slice)
		if p.Fits {
			p.Dollars, presented.Passes = candidate.Price/3600/p.TokensPerSecond*1e6, true
		}
		plans, texts = append(plans, p), append(texts, p.text())
	}
	encoded, err := json.MarshalIndent(plans, "", "  ")
	presented.Text, presented.JSON = strings.TrimSpace(strings.Join(texts, "\n")), string(encoded)
	return presented, err
}
