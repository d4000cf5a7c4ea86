package hlo

// The rules for attention build these composites, and say what their attributes mean. With no bias, dropout or bounds,
// both take a query, a key, a value and a scale.
const (
	// AttentionName gives the output, and for each query the logarithm of its softmax's denominator and its greatest score.
	// Only whether that is minus infinity counts, so a kernel may give the logarithm again.
	AttentionName = "attention"
	// AttentionBackwardName also takes the output's gradient and the first two of those results. It gives the gradients
	// of the query, the key and the value.
	AttentionBackwardName = "attention_backward"
)
