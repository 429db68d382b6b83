"""`ModelSpec`: the single entry point that builds or loads a model by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from pcp_core.errors import PcpError
from pcp_core.models import cards, code_models, foreign, timm_models
from pcp_core.models.checkpoints import read_checkpoint
from pcp_core.models.heads import get_class_count, replace_head
from pcp_core.models.info import LIBRARY_NAMES, ModelInfo, Source, model_info, set_model_info
from pcp_core.models.libraries.common import Request
from pcp_core.models.names import SAVED_KINDS, locate_saved_model, resolve_model_kind
from pcp_core.models.store import load, save


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model's name and loading options, as `create_model` documents them."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    pretrained: bool = False
    weights: Path | None = None
    trust_code: bool = False
    allow_bare_directory: bool = True
    """Whether a name without a path separator may refer to a directory."""

    @property
    def has_trained_weights(self) -> bool:
        kind = resolve_model_kind(self.name, self.allow_bare_directory)
        is_saved = kind in SAVED_KINDS or (kind == "card" and "." in self.name)
        is_stored = kind in ("library", "checkpoint") and not foreign.is_architecture_name(
            self.name
        )
        return self.pretrained or is_saved or is_stored or self.weights is not None

    def load_model(self) -> nn.Module:
        checkpoint = None if self.weights is None else read_checkpoint(self.weights)
        name, kind = self.name, resolve_model_kind(self.name, self.allow_bare_directory)
        pretrained = self.pretrained and checkpoint is None
        if kind in SAVED_KINDS:
            directory = locate_saved_model(name, kind)
            model = self._load_saved_model(directory, trust_code=self.trust_code)
        elif kind == "card":
            model = self._load_card_model(pretrained=pretrained)
        elif kind == "code":
            path, attribute = code_models.split_file_reference(name)
            name = f"{path.expanduser().resolve()}:{attribute}" if path else name
            model = code_models.build_from_code(source := Source("code", name, self.arguments))
            set_model_info(model, ModelInfo(source))
        elif kind == "checkpoint":
            model = foreign.create_checkpoint_model(name, self.arguments)
        elif kind == "library":
            request = Request(
                arguments=self.arguments,
                pretrained=self.has_trained_weights and checkpoint is None,
                checkpoint_keys=[k for s in checkpoint.states for k in s.values]
                if checkpoint
                else (),
            )
            model = foreign.create_library_model(name, request)
        elif name.startswith(foreign.TIMM_PREFIXES):
            request = Request(arguments=self.arguments, pretrained=pretrained)
            model = foreign.create_timm_hub_model(name, request)
        else:
            model = timm_models.create_timm_model(name, self.arguments, pretrained=pretrained)
            info = timm_models.build_timm_info(model, self.arguments, trained=pretrained)
            set_model_info(model, info)
        if checkpoint:
            foreign.load_weights(model, checkpoint)
        return model

    def _load_saved_model(self, directory: Path, *, trust_code: bool) -> nn.Module:
        model = load(directory, trust_code=trust_code)
        if self.arguments.get("num_classes") not in (None, get_class_count(model)):
            model = replace_head(model, self.arguments["num_classes"])
        source = model_info(model).source
        arguments = {key: value for key, value in self.arguments.items() if key != "num_classes"}
        saved_arguments = {"in_chans": 3, **(source.arguments if source else {})}
        if source and source.kind in LIBRARY_NAMES:  # it has other names for these arguments
            foreign.check_task_arguments(self.name, arguments, model)
            arguments = Request(arguments=arguments).translate_arguments()
        for key, value in arguments.items():
            if (saved_value := saved_arguments.get(key)) != value:
                raise PcpError(f"The saved model has {key}={saved_value}, and cannot get {value}.")
        return model

    def _load_card_model(self, *, pretrained: bool) -> nn.Module:
        architecture, _, tag = self.name.partition(".")
        card = cards.get_card_registry().get_item(architecture)
        if not tag and not (pretrained and card.weights):
            model = cards.build_from_card(card, self.arguments)
            if pretrained and list(model.parameters()):
                remedy = "Pass --weights or --no-pretrained"
                raise PcpError(f"'{self.name}' has no pretrained weights. {remedy}.")
            return model
        weights = card.weights[tag or next(iter(card.weights))]
        if weights.timm is not None:
            return cards.build_from_timm(card, weights.timm, self.arguments)
        return self._load_saved_model(card.directory / (weights.saved or ""), trust_code=False)


@contextmanager
def open_as_saved_model(path: Path) -> Iterator[Path]:
    """Yield `path`, or a temporary saved model if it names another library's model."""
    try:
        is_foreign = resolve_model_kind(str(path)) in ("library", "checkpoint")
    except PcpError:
        is_foreign = False  # the caller reports what the path lacks
    if not is_foreign:
        yield path
        return
    with TemporaryDirectory() as directory:
        yield save(ModelSpec(name=str(path), pretrained=True).load_model(), directory)
