"""The tables of ops that end the manual's two pages on StableHLO."""


def _listed(names):
    return ", ".join(f"`{name.removeprefix('stablehlo.')}`" for name in sorted(names))


def with_table(page, mark, docs, refused):
    """A page's text up to its mark, then a row for the ops that share each line in `docs`."""
    rows = {}
    for name, doc in docs:
        rows.setdefault(doc, []).append(name)
    lines = [f"| {_listed(names)} | {doc} |" for doc, names in rows.items()]
    table = [
        "",
        "| Op | Becomes |",
        "| --- | --- |",
        *lines,
        "",
        f"Refused: {_listed(refused)}.",
        "",
    ]
    return page.read_text().partition(mark)[0] + mark + "\n".join(table)
