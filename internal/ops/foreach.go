package ops

import (
	"slices"

	"torchtpu-go/internal/abi"
	"torchtpu-go/internal/aten"
)

// recordEach records a _foreach_ op as one call of its rule for each position of its lists. If the
// rule refuses any of them, nothing is recorded, and PyTorch's own loop takes over.
func (in *invocation) recordEach(args aten.Args) {
	count := -1
	for i := range args.Values {
		switch arg := &args.Values[i]; {
		case in.op.Params[i].Out || arg.Kind == aten.Ints || len(arg.View.Sizes) > 0:
			count = 0
		case arg.Kind == aten.List && count < 0:
			count = len(arg.Items)
		case arg.Kind == aten.List && count != len(arg.Items):
			count = 0
		}
	}
	templates, items := make([]*aten.Template, max(count, 0)), itemsOf(args)
	for i := range templates {
		templates[i] = in.ruled(i, items(i)).template
	}
	if len(templates) == 0 || slices.Contains(templates, nil) {
		in.reply.Status = abi.NeedsComposite
		return
	}
	in.begin(newBytesOf(templates), nil)
	for i, template := range templates {
		in.record(template, items(i))
	}
	in.predict(args, templates...)
}

// itemsOf returns a function that gives the arguments at one position of a foreach op's lists. They last until its next use.
func itemsOf(args aten.Args) func(position int) aten.Args {
	items := args
	items.Values = slices.Clone(args.Values)
	return func(position int) aten.Args {
		for i := range args.Values {
			if args.Values[i].Kind == aten.List {
				items.Values[i] = args.Values[i].Items[position]
			}
		}
		return items
	}
}

func newBytesOf(templates []*aten.Template) (bytes int) {
	for _, template := range templates {
		bytes += template.NewBytes()
	}
	return bytes
}
