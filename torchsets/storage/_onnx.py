"""From a module to the bytes of one ONNX file."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch
from torch import Tensor, nn

from torchsets._core import __version__
from torchsets.data._own_models import ONNX_MODEL, Exported

_OPSET = 20
_AXES = {"image": ("batch", "height", "width")}
"""The names of an input's free axes. Any other has just the batch."""


def fixed_rows(model: nn.Module | None) -> int | None:
    """The one size of a batch that a model from a file takes, if it takes no other."""
    sizes = [x._rows for x in _from_files(model)]
    return next((least for least, most in sizes if least == most), None)


def _from_files(model: nn.Module | None) -> list[Exported]:
    return [] if model is None else [x for x in model.modules() if isinstance(x, Exported)]


def as_onnx(
    module: nn.Module,
    example: Mapping[str, Tensor],
    outputs: Sequence[str],
    metadata: Mapping[str, str],
    model: nn.Module | None,
) -> bytes:
    """`module` takes the tensors of the `example` in their order, and holds the `model`."""
    import onnx
    from onnx_ir.passes import common as passes

    inner = next((onnx.load(x.onnx_file) for x in _from_files(model) if x.onnx_file), None)
    opset = max([_OPSET, *(x.version for x in (inner.opset_import if inner else ()) if not x.domain)])
    first = 1 if fixed_rows(model) else 0
    axes = [dict(list(enumerate(_AXES.get(name, ["batch"])))[first:]) for name in example]
    names: Any = {"input_names": list(example), "output_names": outputs, "dynamic_shapes": axes}
    try:
        with _quiet():
            arguments = tuple(example.values())
            exported: Any = torch.onnx.export(module, arguments, opset_version=opset, verbose=False, **names)
    except Exception as error:  # An exporter fails in many ways of its own.
        first_error: BaseException = error
        while first_error.__cause__ is not None:
            first_error = first_error.__cause__
        cause = str(first_error).strip().split("\n")[0]
        raise ValueError(
            cause
            if "cannot be exported" in cause
            else f"PyTorch cannot export the model or a part of your own ({cause:.300}); mend that, or load "
            "the predictor with stored_outputs=True for a file that takes the model's outputs"
        ) from error
    # The nodes' metadata holds the paths of the source code, and ONNX Runtime warns of unused weights.
    passes.ClearMetadataAndDocStringPass()(exported.model)
    passes.LiftSubgraphInitializersToMainGraphPass()(exported.model)
    passes.RemoveUnusedNodesPass()(exported.model)
    proto = exported.model_proto
    if inner is not None:
        proto = _with_model(proto, onnx.version_converter.convert_version(inner, opset))
    proto.producer_name, proto.producer_version = "torchsets", __version__
    onnx.helper.set_model_props(proto, dict(metadata))
    if proto.ByteSize() > onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError(
            "the model cannot be exported, since one ONNX file holds at most 2 GB; load the predictor with "
            "stored_outputs=True for a file that takes the model's outputs"
        )
    return proto.SerializeToString()


def _with_model(outer: Any, inner: Any) -> Any:
    """Put the graph of `inner` in the place of each node that stands for it, with the weights only once."""
    import onnx.inliner

    graph = onnx.compose.add_prefix_graph(inner.graph, "model/")
    weights = [x.name for x in graph.initializer]
    inputs = [x.name for x in graph.input if x.name not in weights]
    [logits] = [x.name for x in graph.output if len(graph.output) == 1 or x.name == "model/logits"]
    graph.node.append(onnx.helper.make_node("Flatten", [logits], ["rows"]))
    graph.node.append(onnx.helper.make_node("Cast", ["rows"], ["floats"], to=onnx.TensorProto.FLOAT))
    domain, name = ONNX_MODEL.split("::")
    outer.functions.extend(inner.functions)
    outer.functions.append(
        onnx.helper.make_function(domain, name, inputs + weights, ["floats"], graph.node, inner.opset_import)
    )
    outer.graph.initializer.extend(graph.initializer)
    known = {x.domain for x in outer.opset_import}
    outer.opset_import.extend(x for x in inner.opset_import if x.domain not in known)
    for node in outer.graph.node:
        node.input.extend(weights if node.domain == domain else ())
    return onnx.inliner.inline_local_functions(outer)


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence what the exporters say of their own workings."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
