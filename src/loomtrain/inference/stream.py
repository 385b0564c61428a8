"""From a source of weights and some rows to their predictions, in order, on this node's ranks."""

import logging
import tempfile
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from loomtrain import devices
from loomtrain.config import Config
from loomtrain.devices.base import Device
from loomtrain.errors import UserError
from loomtrain.inference.request import Options, make_request
from loomtrain.inference.results import Results
from loomtrain.inference.workers import in_turn
from loomtrain.launch.environment import detect_launcher
from loomtrain.resolve.layout import layout_of
from loomtrain.specs.devices import resolve_accelerator
from loomtrain.utils import console

logger = logging.getLogger(__name__)


def predictions(
    source: str,
    data: str | Sequence[Any],
    overrides: Sequence[str],
    options: Options,
    for_table: bool,
) -> Generator[dict[str, Any], None, None]:
    """Yield each row with its answer. `data` says where the rows are, or is the rows themselves.

    A table gets a column for each class's probability.
    """
    with tempfile.TemporaryDirectory(prefix="loomtrain-") as scratch:
        request = make_request(source, data, overrides, options, Path(scratch))
        device = _select_device(request.config)
        ranks = _count_ranks(request.config, device)
        from loomtrain.inference.rank import predict_share  # torch loads after the device is chosen

        shares = [partial(predict_share, request, device, rank, ranks) for rank in range(ranks)]
        chunks = in_turn(shares, Path(scratch)) if ranks > 1 else shares[0]()

        results = Results(for_table)
        with console.progress_bar(ticking=False) as bar:
            progress = bar.add_task("predicting", total=None, note="")
            for chunk in chunks:
                for notice in chunk.notices:
                    logger.info(notice)
                rows = results.add(chunk)
                bar.update(progress, note=f"{results.rows:,} rows", refresh=True)
                yield from rows

    for remark in results.remarks(data if isinstance(data, str) else "the input"):
        logger.info(remark)


def _select_device(config: Config) -> Device:
    name = resolve_accelerator(config.trainer.accelerator)
    if name not in ("auto", "cpu", "cuda"):
        logger.info(f"Predicting on the CPU, since on {name} every new length would be compiled.")
        config = replace(config, trainer=replace(config.trainer, accelerator="cpu"))
    return devices.select(config)


def _count_ranks(config: Config, device: Device) -> int:
    ranks_of_layout = layout_of(config, 1).world_size
    ranks = config.trainer.devices
    if ranks == "auto":
        ranks = detect_launcher().first_rank(max(device.count(), ranks_of_layout)).local_ranks
    if ranks_of_layout > 1:
        logger.info(
            f"Each of the {ranks} ranks holds the whole model, and takes its share of the rows."
        )
    if not device.shared and ranks > device.count():
        raise UserError(
            f"This node has {device.count()} {device.name} devices for {ranks} ranks. "
            "Lower trainer.devices."
        )
    return ranks
