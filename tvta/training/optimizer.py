"""Which optimizer updates each parameter, which parameters decay, and the state that a run stores."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from tvta.model.mamba import Mamba
from tvta.model.network import TVTA
from tvta.settings.train import TrainConfig
from tvta.training.muon import Muon


class Optimizer:
    """Adam or AdamW. With `train.optimizer = "muon"`, Muon updates the hidden weight matrices instead."""

    def __init__(self, model: TVTA, config: TrainConfig) -> None:
        self._names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
        self._names_by_index = _map_indexes_to_names(model)
        matrices = _find_hidden_matrices(model) if config.optimizer == "muon" else {}
        exempt = _find_decay_exempt_parameters(model)
        others = [weight for weight in model.parameters() if weight not in matrices]
        groups = [
            {"params": [weight for weight in others if weight not in exempt], "weight_decay": config.weight_decay},
            {"params": [weight for weight in others if weight in exempt], "weight_decay": 0.0},
        ]
        is_decoupled = config.optimizer != "adam"
        is_on_gpu = model.decoder.classifier.weight.is_cuda
        adam = torch.optim.Adam(groups, fused=True, capturable=is_on_gpu, decoupled_weight_decay=is_decoupled)
        self._optimizers: list[torch.optim.Optimizer] = (
            [adam, Muon(matrices, config.weight_decay)] if matrices else [adam]
        )

    def step(self, learning_rate: float | Tensor) -> None:
        """Update each parameter that has a gradient."""
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            optimizer.step()

    def state_dict(self) -> dict[str, Tensor]:
        """The state, under keys such as `decoder.classifier.bias.exp_avg`."""
        return {
            f"{self._names[weight]}.{field}": value
            for optimizer in self._optimizers
            for weight, fields in optimizer.state.items()
            for field, value in fields.items()
        }

    def load_state_dict(self, stored: dict[str, Tensor]) -> None:
        """Copy the result of `state_dict`. Older runs store a parameter's index instead of its name."""
        parameters = {name: weight for weight, name in self._names.items()}
        by_name: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in stored.items():
            name, _, field = key.rpartition(".")
            name = self._names_by_index.get(name, name)
            # Fused Adam requires a parameter's state to have its strides, which are channels-last on a GPU.
            layout = value if field == "step" else parameters[name]
            by_name[name][field] = torch.empty_like(layout).copy_(value)
        for optimizer in self._optimizers:
            names = [self._names[weight] for group in optimizer.param_groups for weight in group["params"]]
            state = {index: by_name[name] for index, name in enumerate(names) if name in by_name}
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def _find_batch_norm_parameters(model: nn.Module) -> set[Tensor]:
    return {weight for layer in model.modules() if isinstance(layer, nn.BatchNorm2d) for weight in layer.parameters()}


def _find_decay_exempt_parameters(model: nn.Module) -> set[Tensor]:
    """Batch norm, and what sets Mamba's dynamics: decay would pull all of its states to one time scale."""
    mixers = [layer for layer in model.modules() if isinstance(layer, Mamba)]
    dynamics = {mixer.get_parameter(name) for mixer in mixers for name in ("A_log", "D", "dt_proj.bias")}
    return _find_batch_norm_parameters(model) | dynamics


def _find_hidden_matrices(model: TVTA) -> dict[Tensor, int]:
    """Each weight that maps features to features, and the number of matrices stacked in its rows: one per RNN gate."""
    input_and_output_layers = {*model.encoder.embedding.modules(), model.decoder.classifier}
    if model.decoder.vga:
        input_and_output_layers.add(model.decoder.vga.viseme_head)
    matrices: dict[Tensor, int] = {}
    for layer in model.modules():
        if isinstance(layer, nn.RNNBase):
            gated = (weight for name, weight in layer.named_parameters() if name.startswith(("weight_ih", "weight_hh")))
            matrices |= {weight: len(weight) // layer.hidden_size for weight in gated}
        elif isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d) and layer not in input_and_output_layers:
            is_depthwise, is_vector = getattr(layer, "groups", 1) > 1, len(layer.weight) == 1
            if not (is_depthwise or is_vector):
                matrices[layer.weight] = 1
    return matrices


def _map_indexes_to_names(model: nn.Module) -> dict[str, str]:
    """Older runs numbered the parameters in the model's order, with those of batch norm last."""
    norms = _find_batch_norm_parameters(model)
    ordered = sorted(model.named_parameters(), key=lambda named: named[1] in norms)
    return {str(number): name for number, (name, _) in enumerate(ordered)}
