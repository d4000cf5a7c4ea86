package host

import (
	"slices"
	"strings"
	"testing"
)

func TestTheCacheFollowsItsVariables(t *testing.T) {
	type variables = map[string]string
	for _, c := range []struct {
		environment variables
		folder      string
		limit       int64
		problem     string
	}{
		{nil, "/default", 4 << 30, ""},
		{variables{"TORCH_TPU_CACHE_DIR": " Off "}, "", 0, ""},
		{variables{"TORCH_TPU_CACHE_DIR": "~/My Cache", "HOME": "/home", "TORCH_TPU_CACHE_LIMIT": "16 GB"}, "/home/My Cache", 16e9, ""},
		{variables{"TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT": "/a", "TORCH_TPU_CACHE_LIMIT": "512mib"}, "/a", 512 << 20, ""},
		{variables{"TORCH_TPU_CACHE_LIMIT": "big"}, "", 0, "512MiB"},
		{variables{"TORCH_TPU_CACHE_SHARED": "perhaps"}, "", 0, "no, yes"},
	} {
		disk, err := Host{Environment: c.environment, DefaultCache: "/default"}.Disk()
		switch {
		case err != nil || c.problem != "":
			if err == nil || c.problem == "" || !strings.Contains(err.Error(), c.problem) {
				t.Errorf("%v gave the error %v", c.environment, err)
			}
		case (disk == nil) != (c.folder == "") || disk != nil && (disk.Folder != c.folder || disk.Limit != c.limit):
			t.Errorf("%v gave %+v", c.environment, disk)
		}
	}
}

func TestDumpFlagsAreLeftOutOfKeys(t *testing.T) {
	if got := flagsThatMatter(" --xla_dump_to=/a  --xla_cpu_enable_fast_math --xla_dump_hlo_as_text"); !slices.Equal(got, []string{"--xla_cpu_enable_fast_math"}) {
		t.Errorf("got %q", got)
	}
}
