"""Each private name of torch, checked through behaviour that torch's public API causes."""

import ast
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from pcp_core.utils import torch_internals as internals
from tests.test_project import SOURCE_PATHS


class FunctionLog(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.functions = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.functions.append(func)
        return func(*args, **(kwargs or {}))


def test_no_other_module_uses_private_attributes():
    allowed = {"_replace", "_asdict", "_fields", "_exit"}
    for path in set(SOURCE_PATHS) - {Path(internals.__file__)}:
        source = path.read_text("utf-8")
        assert not re.search(r"currentframe|_getframe|from torch\S*(\._| import .*\b_)", source), (
            path
        )
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute) and re.match("_[^_]", node.attr):
                is_defined_here = re.search(rf"(def |self\.){node.attr}\b(:| =|\()", source)
                assert node.attr in allowed or is_defined_here, (path, node.attr)


def test_every_public_name_is_tested():
    names = re.findall(
        r"^(?:def )?([A-Za-z]\w+)(?:\(| =|,)", Path(internals.__file__).read_text(), re.M
    )
    assert names
    assert not [name for name in names if f"internals.{name}" not in Path(__file__).read_text()]


def test_convolutions_share_a_base_and_receive_weights_in_conv_forward():
    assert issubclass(nn.ConvTranspose1d, internals.ConvolutionBase)
    conv = nn.Conv2d(1, 1, 1)
    setattr(conv, internals.CONV_FORWARD, lambda x, weight, bias: (x, weight, bias))
    assert conv("x") == ("x", conv.weight, conv.bias)


def test_compiled_module_and_compiled_call():
    module = nn.ReLU()
    assert dict(torch.compile(module).named_children()) == {internals.COMPILED_MODULE: module}
    module.compile(backend=lambda graph, inputs: pytest.fail("compiled"))
    internals.discard_compiled_call(module)
    assert module(torch.tensor(-1.0)) == 0


def test_module_dicts_are_live():
    norm = nn.BatchNorm1d(1)
    internals.get_parameter_dict(norm)["weight"] = internals.get_buffer_dict(norm)[
        "running_var"
    ] = None
    assert norm.weight is norm.running_var is None


@pytest.mark.parametrize(
    "kind", ["forward", "forward_pre", "load_state_dict_pre", "load_state_dict_post"]
)
def test_hook_dict_holds_registered_hook(kind):
    module = nn.ReLU()
    handle = getattr(module, f"register_{kind}_hook")(print)
    hook = internals.get_hook_dict(module, kind)[handle.id]
    assert getattr(hook, "hook", hook) is print


def test_tensor_attributes():
    x = torch.ones(2)
    version = internals.get_version(x)
    assert internals.get_view_base(x[:1].zero_()) is x
    assert internals.get_version(x) > version
    assert not internals.get_backward_hooks(x.requires_grad_())
    x.register_hook(print)
    assert internals.get_backward_hooks(x)


def test_lazy_clone_copies_on_write():
    x = torch.ones(2)
    assert internals.clone_lazily(x).zero_().tolist() == [0, 0]
    assert x.tolist() == [1, 1]


def test_pytree_functions():
    tree = {"a": (1, "b"), "c": [2]}
    assert internals.list_leaves(tree) == [1, "b", 2]
    assert internals.map_leaves_of_type(int, str, tree) == {"a": ("1", "b"), "c": ["2"]}


def test_function_modes_are_listed_and_disabled():
    with FunctionLog() as log:
        assert internals.list_function_modes() == [log]
        with internals.disable_torch_function():
            torch.ones(1)
    assert not log.functions


def test_plain_call_excludes_modes_transforms_and_tracers():
    x, results = torch.ones(1), []

    def record_result(x):
        results.append(internals.is_plain_call(x))
        return x + 1

    for context in (FunctionLog(), FlopCounterMode(display=False), forward_ad.dual_level()):
        with context:
            record_result(x)
    record_result(nn.Parameter(x))
    torch.vmap(record_result)(x)
    torch.jit.trace(record_result, x, check_trace=False)
    torch.compile(record_result, backend="eager", fullgraph=True)(x)
    record_result(x)
    assert results == [False] * 7 + [True]


def test_wrapper_tensor_reaches_torch_dispatch():
    class Wrapper(Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with internals.disable_subclass_torch_function():
                return func(*args)

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.tensor(7.0)

    x = internals.create_wrapper_tensor(Wrapper, (2, 3), (1, 2), dtype=torch.float64, device="cpu")
    assert (x.shape, x.stride(), x.sum().item()) == ((2, 3), (1, 2), 7)


def test_dispatch_mode_sees_mutating_operators():
    class Log(internals.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            flags.append(internals.is_mutating_operator(func))
            return func(*args)

    x, flags = torch.ones(1), []
    with Log():
        assert internals.count_dispatch_modes() == 1
        x.neg().neg_()
    assert flags == [False, True]
    assert internals.count_dispatch_modes() == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_each_recorder_of_operators_is_detected():
    def record_flags(x):
        flags.append((internals.is_recording_operators(), internals.is_function_transform_active()))
        return x + 1

    x, flags = torch.ones(1, requires_grad=True), []
    record_flags(x)
    torch.vmap(record_flags)(x)
    torch.jit.trace(record_flags, x, check_trace=False)
    with forward_ad.dual_level():
        record_flags(x)
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, [])
    checkpoint.checkpoint(record_flags, x, use_reentrant=False, context_fn=contexts)
    assert flags == [(False, False), (True, True), *[(True, False)] * 3]


def test_export_flag_unit_sizes_and_symbols():
    class Model(nn.Module):
        def forward(self, x):
            return x + internals.is_exporting()

    with internals.allow_unit_sizes():
        axes = ({0: torch.export.Dim.AUTO},)
        program = torch.export.export(Model(), (torch.ones(1),), dynamic_shapes=axes)
    size = next(iter(program.graph.nodes)).meta["val"].shape[0]
    assert internals.get_symbol(size) in program.range_constraints
    assert program.module()(torch.zeros(2)).tolist() == [1, 1]
    assert torch.compile(Model(), backend="eager", fullgraph=True)(torch.zeros(1)) == 0


def test_dynamo_shows_the_exposed_pad_to_a_mode():
    class Negate(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return -args[0] if func is internals.COMPILED_PAD else func(*args, **(kwargs or {}))

    def pad_in_mode(x):
        internals.expose_pad_to_modes()
        with Negate():
            return F.pad(x, (1, 0))

    assert torch.compile(pad_in_mode, backend="eager", fullgraph=True)(torch.ones(1)).tolist() == [
        -1
    ]


def test_caller_frames_start_in_torch_for_a_module_call():
    class Model(nn.Module):
        def forward(self):
            return next(internals.iterate_caller_frames()).f_code.co_filename

    assert Model()() == internals.MODULE_CALL_FILE


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpoint_recomputes_the_located_function(use_reentrant):
    def square(x):
        for frame in internals.iterate_caller_frames():
            if not calls and (location := internals.find_checkpoint_function(frame)):
                function = getattr(*location)
                setattr(*location, lambda *args, f=function: calls.append("recomputed") or f(*args))
        return x * x

    x, calls = torch.ones((), requires_grad=True), []
    checkpoint.checkpoint(square, x, use_reentrant=use_reentrant).backward()
    assert calls == ["recomputed"]


def test_eager_dispatch_mode_binds_arguments_and_can_be_disabled():
    class Log(internals.EagerDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(internals.bind_arguments(func, args, kwargs or {}))
            return func(*args, **(kwargs or {}))

    x, calls = torch.ones(()), []
    with Log():
        x + 2
        with internals.disable_dispatch_modes():
            x.neg()
    assert calls == [{"self": x, "other": 2, "alpha": 1}]
    assert not hasattr(Log.__torch_dispatch__, "__wrapped__")


def test_state_methods_and_metadata():
    layer = nn.BatchNorm1d(1)
    assert internals.get_state_metadata(layer.state_dict()) == {"": {"version": 2}}
    state = {**layer.state_dict(), "other": torch.ones(1)}
    setattr(layer, internals.SAVE_STATE, lambda destination, *_: destination.update(key=1))
    setattr(layer, internals.LOAD_STATE, lambda *args: args[5].append("marker"))
    assert layer.state_dict() == {"key": 1}
    assert layer.load_state_dict(state, strict=False).unexpected_keys == ["marker"]


def test_tensor_builders_are_what_pickle_names():
    for value in (torch.ones(1), nn.Parameter(torch.ones(1))):
        builder = value.__reduce_ex__(2)[0]
        assert internals.TENSOR_BUILDERS[f"{builder.__module__}.{builder.__name__}"] is builder


def test_spandrel_call_is_the_descriptors_argument():
    from spandrel import ImageModelDescriptor

    arguments = (nn.Identity(), {}, None, "Restoration", [], True, True, 1, 3, 3)
    descriptor = ImageModelDescriptor(*arguments, call_fn=torch.add)
    assert internals.get_spandrel_call(descriptor) is torch.add
