"""The Dense module of sentence-transformers, which some embedders apply after their pooling, and its files."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.modeling_utils import load_state_dict

from ldata.common.errors import UserError, first_line
from ldata.common.files import write_json
from ldata.common.pretrained import Pretrained

_WEIGHTS = "model.safetensors"
_OLDER_WEIGHTS = "pytorch_model.bin"
_EMBEDDING = "sentence_embedding"
_FIX = "To train the transformer without it, set model.sentence_pooling_method."


class Dense(nn.Module):
    """A linear layer with an activation, and with a residual connection if its config asks for one.

    Args:
        config: The content of the module's `config.json`.
    """

    def __init__(self, config: dict[str, Any], activation: nn.Module) -> None:
        super().__init__()
        self._config = config
        sizes = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
        self.activation_function = activation
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Returns float32 [texts, out_features]."""
        embeddings = embeddings.to(self.linear.weight.dtype)
        output: Tensor = self.activation_function(self.linear(embeddings))
        if self.residual is not None:
            output = output + self.residual(embeddings)
        return output.float()

    @classmethod
    def read(cls, model: Pretrained, path: str, width: int) -> "Dense":
        """Returns the module in the subfolder `path` of the model, which must take embeddings of that width."""
        place = f"The module {path} of {model}"
        config = model.read_json(f"{path}/config.json")
        weights = model.find_file(f"{path}/{_WEIGHTS}") or model.find_file(f"{path}/{_OLDER_WEIGHTS}")
        if config is None or weights is None:
            raise UserError(f"{place} lacks its config.json or its {_WEIGHTS}. {_FIX}")
        input_name = config.get("module_input_name") or _EMBEDDING
        output_name = config.get("module_output_name") or _EMBEDDING
        if input_name != _EMBEDDING or output_name != _EMBEDDING:
            raise UserError(f"{place} does not turn the pooled embedding into the final one. {_FIX}")
        if config["in_features"] != width:
            raise UserError(f"{place} takes {config['in_features']} dimensions, and would get {width}. {_FIX}")
        name = config.get("activation_function", "torch.nn.Tanh")
        activation = getattr(nn, name.rpartition(".")[2], None)
        if not name.startswith("torch.nn.") or not (isinstance(activation, type) and issubclass(activation, nn.Module)):
            raise UserError(f"{place} has the activation {name}, which is no module of torch.nn. {_FIX}")
        layer = cls(config, activation())
        try:
            layer.load_state_dict(load_state_dict(str(weights)))
        except (OSError, RuntimeError, SafetensorError, UnpicklingError) as error:
            raise UserError(f"{weights} does not load ({first_line(error)}). Restore the file.") from error
        return layer

    def write(self, folder: Path) -> None:
        """Writes the config as it was read, and the weights as they are now."""
        write_json(folder / "config.json", self._config)
        save_file({name: weight.cpu().contiguous() for name, weight in self.state_dict().items()}, folder / _WEIGHTS)
