"""`shardwright tile`: matrix products over tiles, and weights quantized tile by tile."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from shardwright.cli import terminal
from shardwright.cli.app import Dim, Force, Json, Model, NoValidate, Output, app
from shardwright.cli.conversions import facts, show_facts
from shardwright.cli.verdicts import json_on_mismatch, show_verdict, verdict_json

if TYPE_CHECKING:
    from shardwright.api.tiling import Loss, TiledWeight

_MOST_ROWS = 12


@app.command()
def tile(
    model: Model,
    output: Output,
    tiles: Annotated[
        list[str] | None,
        typer.Option(
            "--tile",
            metavar="NAME:AXIS=SIZE",
            help="A weight or a glob of weights, one of its axes, and the size of a tile there.",
        ),
    ] = None,
    bits: Annotated[
        int | None, typer.Option(metavar="8|4", help="Quantize the weights, with one scale a tile.")
    ] = None,
    dim: Dim = None,
    no_validate: NoValidate = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Tile the matrix products that read some weights, or quantize those weights tile by tile."""
    import msgspec

    from shardwright.api.delivering import save_validated
    from shardwright.api.tiling import measure_loss, tile_with_record
    from shardwright.dimensions import parse_dims
    from shardwright.files import check_output

    check_output(output, force=force)
    dims = parse_dims(dim)
    result = tile_with_record(model, tiles or (), bits=bits)
    # Before the output is written: it may replace the source.
    losses = measure_loss(model, result.model, dims) if bits and not no_validate else None
    with json_on_mismatch(json):
        report = save_validated(
            result.reference, result.model, output, force=force, validate=not no_validate, dims=dims
        )
    if len(set(result.opsets)) > 1:
        terminal.tell("note: raised the opset from {} to {}.".format(*result.opsets))
    about = facts(result.model, output)
    if json:
        more = msgspec.to_builtins({"bits": bits, "weights": result.weights, "loss": losses})
        terminal.show_json(about | more | {"validation": verdict_json(report)})
        return
    show_facts(about)
    _show_weights(result.weights, bits)
    _show_losses(losses or [])
    show_verdict(report)


def _show_weights(weights: list[TiledWeight], bits: int | None) -> None:
    shown = sorted(weights, key=lambda weight: -(weight.relative_error or 0))[:_MOST_ROWS]
    rows = [
        [w.name, w.type, *(" x ".join(map(str, sizes)) for sizes in (w.tile, w.counts))]
        + ([f"{w.relative_error:.2%}"] if bits else [])
        for w in shown
    ]
    errors = [f">error in {bits} bits"] if bits else []
    terminal.show_table(["weight", "type", "tile", "tiles", *errors], rows)
    if others := len(weights) - len(shown):
        terminal.show(f"... and {others:,} more weights")
    terminal.show()


def _show_losses(losses: list[Loss]) -> None:
    for loss in sorted(losses, key=lambda loss: -loss.relative_error)[:3]:
        terminal.show(
            f"Quantizing loses {loss.relative_error:.2%} of {loss.name!r} on generated inputs "
            f"(largest error {loss.max_abs_error:.2g})."
        )
    if losses:
        terminal.show("The check below is against the original on the dequantized weights.")
