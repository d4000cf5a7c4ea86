package device

import (
	"syscall"

	"github.com/dustin/go-humanize"

	"torchtpu-go/internal/fault"
	"torchtpu-go/internal/pjrt"
)

const limitVariable = "TORCH_TPU_MEMORY_LIMIT"

// capacity returns a device's memory in bytes, which is the host's if the plugin does not say.
func capacity(hardware pjrt.Device) int {
	if limit := hardware.MemoryStats().Limit; limit > 0 {
		return limit
	}
	var host syscall.Sysinfo_t
	_ = syscall.Sysinfo(&host)
	return int(host.Totalram) * int(host.Unit)
}

// Reserve panics unless new storages fit beside the others. It counts them as PyTorch does, when they
// are made, so the op that does not fit is never recorded, and all that came before stays right.
func (d *Device) Reserve(bytes int) {
	if held := d.Memory.InStorages; bytes > 0 && bytes > d.Limit-held && !d.runtime.IsDry {
		size := func(bytes int) string { return humanize.IBytes(uint64(bytes)) }
		panic(fault.New(fault.OutOfMemory, "tpu is out of memory. Tried to allocate %s, while tensors hold %s of the device's %s. "+
			"Use a smaller batch, or free tensors.%s", size(bytes), size(held), size(d.Limit), d.limitNote))
	}
}
