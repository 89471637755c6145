"""How many inputs go to the model at once, and which need not go again."""

from xai_torch import devices
from xai_torch.data.repeats import Memo
from xai_torch.models.box import BlackBox

_MIN_BATCH, _CPU_BATCH, _HOST_BATCH, _DEVICE_BATCH = 256, 2**13, 2**15, 2**21
_CPU_BATCH_FLOPS, _MIN_COSTLY_BATCH = 2**34, 4
# Copies of an input on its way to the model, and a guess at the model's own needs.
_BYTES_A_FEATURE, _BYTES_AN_INPUT = 64, 2**13
# Finding a repeat takes about as long as a call of a small net of a table.
_SAVING_ON_SMALL_NETS, _SAVING = 0.5, 0.1


def batch_size_of(box: BlackBox) -> int:
    """The user's, or what stays in a CPU's cache, more on the host, and on a GPU all that fit."""
    if box.core.batch_size is not None:
        return box.core.batch_size
    width = max(len(box.schema.features), box.outputs.model_width * bool(box.outputs.steps))
    if box.on_host:
        size = min(_HOST_BATCH, 2**23 // width)
    elif box.device.type == "cpu":
        size = min(_CPU_BATCH, 2**20 // width)
    else:
        needed = _BYTES_A_FEATURE * width + _BYTES_AN_INPUT
        size = min(_DEVICE_BATCH, devices.free_bytes(box.device) // 2 // needed)
    size = max(min(_MIN_BATCH, 2**23 // width), size)
    if box.device.type != "cpu" or not box.core.flops:
        return size
    # A costly model's activations are far larger than its input, and would leave the cache.
    return min(size, max(_MIN_COSTLY_BATCH, int(_CPU_BATCH_FLOPS / box.core.flops)))


def memo_for(box: BlackBox) -> Memo | None:
    """None for a converted model, and on an accelerator, where a repeat is cheaper than a wait."""
    core = box.core
    is_converted = core.live_model is None and not core.on_host
    if is_converted or not devices.is_host(box.device):
        return None
    return Memo(_SAVING if core.flops or core.on_host else _SAVING_ON_SMALL_NETS)
