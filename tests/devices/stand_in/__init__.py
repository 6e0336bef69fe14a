"""A simulated GPU, on the CPU's memory. Importing this adds it to torch for good.

Like CUDA, it refuses to mix devices, has a generator of its own, warns whenever the host waits for
it, and captures and replays graphs. It cannot go on after an index out of range, and cannot capture
``torch.normal`` on tensors or a thread's first convolution. None of these rules has been checked on
a GPU. It cannot show how real streams, cuDNN, TF32's rounding or a second GPU behave, and it says
nothing about speed. ``make test DEVICE=cuda`` runs the same tests on a real one.
"""

import contextlib
import types

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "npu"  # TorchRL's collector refuses a device whose name it does not know
_setup_privateuseone_for_python_backend(NAME, module := types.ModuleType(f"torch.{NAME}"))

from tests.devices.stand_in import graphs, kernels, memory, state  # noqa: E402

DEVICE = memory.DEVICE
for answer, questions in {
    True: ["is_available", "is_initialized", "is_tf32_supported"],
    False: ["_is_in_bad_fork"],
}.items():
    vars(module).update(dict.fromkeys(questions, lambda answer=answer: answer))
vars(module).update(
    device_count=lambda: 1,
    current_device=lambda: DEVICE.index,
    device=lambda device: contextlib.nullcontext(),
    get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    manual_seed_all=state.generator.manual_seed,
    get_rng_state=lambda device=None: state.generator.get_state(),
    set_rng_state=lambda saved, device=None: state.generator.set_state(saved),
    set_sync_debug_mode=state.set_sync_debug_mode,
    synchronize=graphs.synchronize,
    Stream=graphs.Stream,
    stream=graphs.select,
    current_stream=graphs.current_stream,
    CUDAGraph=graphs.Graph,
)
memory.install()
kernels.install()
