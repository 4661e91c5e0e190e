"""`oxteam export`: a run's model as one ONNX file, from a picture's bytes to each class's probability."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from oxteam import storage
from oxteam.errors import UserError, in_brief, missing_extra, size_in_words
from oxteam.vision.calibration import Calibration
from oxteam.vision.classifier import Classifier, ModelConfig

_OPSET = 18  # the first whose Resize can antialias
_MAX_BYTES = 2_000_000_000  # of one protobuf
_TOLERANCE = 1e-3


class _Probabilities(nn.Module):
    def __init__(self, classifier: Classifier, calibration: Calibration) -> None:
        super().__init__()
        self.classifier = classifier.to(memory_format=torch.contiguous_format)
        self.calibration = calibration

    def forward(self, resized: torch.Tensor) -> torch.Tensor:
        return self.calibration.probabilities(self.classifier(resized))


def export(run: Path, out: Path) -> None:
    """Writes nothing unless ONNX Runtime gives torch's answers."""
    try:
        import onnx
        import onnxruntime
        import onnxscript  # noqa: F401  # torch's exporter needs it
    except ImportError as error:
        raise UserError(f"Exporting {missing_extra('onnx')}") from error
    classifier = Classifier.load(run)
    config, size = classifier.config, classifier.config.image_size
    model = _Probabilities(classifier, Calibration.load(run)).eval()
    if sum(parameter.nbytes for parameter in model.parameters()) > _MAX_BYTES:
        raise UserError(f"One ONNX file holds up to {size_in_words(_MAX_BYTES)}. Train a smaller --model.")
    trial = torch.randint(256, (3, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))

    exported = _trace(model, trial[:2], config.architecture)
    _accept_any_size(onnx, exported.graph, size)
    onnx.helper.set_model_props(exported, {key: json.dumps(value) for key, value in _metadata(config).items()})
    content = exported.SerializeToString()

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    with torch.no_grad():
        gap = np.abs(session.run(None, {"images": trial.numpy()})[0] - model(trial).numpy()).max()
    if not gap <= _TOLERANCE:
        raise UserError(f"In ONNX, {config.architecture}'s probabilities are off by {gap:.2g}. Train another --model.")
    with storage.replacing(out) as draft:
        draft.write_bytes(content)


def _metadata(config: ModelConfig) -> dict[str, Any]:
    """Version 2 has something that a reader of version 1 must not overlook."""
    newer = {key: value for key, value in (("multi_label", config.multi_label), ("scale", config.scale)) if value}
    usual = {"classes": config.names, "image_size": config.image_size, "mask": config.mask}
    return {"version": 2 if newer else 1, **usual, **newer}


def _trace(model: nn.Module, example: torch.Tensor, architecture: str) -> Any:
    for noisy in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(noisy).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                model,
                (example,),
                dynamo=True,
                opset_version=_OPSET,
                output_names=["probabilities"],
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
                verbose=False,
            )
    except Exception as error:
        cause = in_brief(error.__cause__ or error)
        raise UserError(f"torch cannot export {architecture} to ONNX: {cause}. Train another --model.") from error
    assert program is not None
    exported = program.model_proto
    for node in exported.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return exported


def _accept_any_size(onnx: Any, graph: Any, size: int) -> None:
    """Put a resize first, which is Pillow's to within rounding, and leaves a picture of the right size as it is."""
    helper, resized = onnx.helper, graph.input.pop()
    batch = resized.type.tensor_type.shape.dim[0].dim_param
    graph.input.append(helper.make_tensor_value_info("images", onnx.TensorProto.UINT8, [batch, "height", "width", 3]))
    graph.initializer.append(helper.make_tensor("image_size", onnx.TensorProto.INT64, [2], [size, size]))
    settings = {"mode": "linear", "antialias": 1, "exclude_outside": 1, "axes": [1, 2]}
    graph.node.insert(0, helper.make_node("Resize", ["images", "", "", "image_size"], [resized.name], **settings))
