"""Files whose tensors have the names of a loaded model, and not those that are usual on disk.

`transformers` 5 renames a few modules as it loads them, and stacks each layer's experts. With
`save_original_format=False`, or from a state dict, it saves them that way.
"""

import re
from dataclasses import replace

from loomtrain.interop.hf.stored import StoredTensor
from loomtrain.specs.families.family import Family

# The matrices of an expert that each stacked tensor holds, one below the other.
_STACKED_MATRICES = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def under_names_on_disk(
    tensors: dict[str, StoredTensor], family: Family
) -> dict[str, StoredTensor]:
    """Return a folder's tensors by their usual names, with a tensor for each expert's matrix."""
    modules_on_disk = _renamed_modules(family)
    renamed: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        pattern, layer = _with_star_for_layer(module)
        if _is_stack_of_experts(name, tensor, family):
            renamed |= _each_expert(tensor, _STACKED_MATRICES[leaf], layer, family)
        elif pattern in modules_on_disk:
            renamed[f"{modules_on_disk[pattern].replace('*', layer)}.{leaf}"] = tensor
        else:
            renamed[name] = tensor
    return renamed


def _renamed_modules(family: Family) -> dict[str, str]:
    """Map each name that a module has only in memory to its name on disk."""
    modules = {}
    for on_disk in family.modules.values():
        in_memory = family.name_in_memory(on_disk)
        if in_memory != on_disk:
            modules[in_memory] = on_disk
            modules[in_memory.removeprefix(family.prefix)] = on_disk  # saved without a head
    return modules


def _with_star_for_layer(module: str) -> tuple[str, str]:
    """Return a module's name as a family's record has it, and the number of its layer."""
    number = _LAYER_NUMBER.search(module)
    if number is None:
        return module, ""
    return _LAYER_NUMBER.sub("*", module, count=1), number[0]


def _is_stack_of_experts(name: str, tensor: StoredTensor, family: Family) -> bool:
    has_experts = "blocks.*.mlp.experts.down" in family.modules
    has_name = name.endswith(tuple(f".mlp.experts.{leaf}" for leaf in _STACKED_MATRICES))
    return has_experts and has_name and len(tensor.shape) == 3


def _each_expert(
    stack: StoredTensor, matrices: tuple[str, ...], layer: str, family: Family
) -> dict[str, StoredTensor]:
    experts, rows, columns = stack.shape
    height = rows // len(matrices)
    tensors = {}
    for place, matrix in enumerate(matrices):
        module = family.module(f"blocks.*.mlp.experts.{matrix}").replace("*", layer)
        for expert in range(experts):
            name = f"{module.replace('#', str(expert))}.weight"
            tensors[name] = replace(
                stack, shape=(height, columns), expert=expert, first_row=place * height
            )
    return tensors
