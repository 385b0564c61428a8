"""NxDT's keys for the Neuron runtime, which are collected in the setting `neuron`."""

from loomtrain.config.nxdt.translation import Translation

# The variable of the environment that each name in `neuron` sets on Trainium.
NEURON_VARIABLES = {
    "aync_exec_max_inflight_requests": "NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS",
    "bucket_size_collectives": "BUCKET_CAP_MB",
    "neuron_rt_exec_timeout": "NEURON_RT_EXEC_TIMEOUT",
    "neuron_experimental_compress_rg": "NEURON_EXPERIMENTAL_COMPRESS_RG",
    "lnc": "NEURON_LOGICAL_NC_CONFIG",
    "softmax": "NEURON_FUSE_SOFTMAX",
}
_KEYS = (
    "compiler_flags",
    "aync_exec_max_inflight_requests",
    "bucket_size_collectives",
    "neuron_rt_exec_timeout",
    "neuron_experimental_compress_rg",
    "trainer.lnc",
    "trainer.sequential_move_factor",
    "model.fusions.softmax",
    "model.fusions.flash_attention",
    "model.transpose_nki_inputs",
)


def collect_keys(translation: Translation) -> None:
    """Move the keys into `neuron`, each under the last part of its name."""
    translation.implied.add("neuron")  # its keys are named one by one
    already_collected = translation.get("neuron")
    keys = list(_KEYS)
    if isinstance(already_collected, dict):  # as in a run's config.yaml
        keys = [f"neuron.{name}" for name in already_collected] + keys

    for key in keys:
        value = translation.take(key)
        if value is None:
            continue
        _, _, name = key.rpartition(".")
        translation.put("neuron", {name: value})
        translation.machinery.add(key)
        if name in NEURON_VARIABLES or name == "compiler_flags":
            translation.only_on_neuron.append(key)
        else:
            translation.ignored.append(key)
