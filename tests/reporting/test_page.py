"""The page, as a browser shows it. The tests that need one are skipped without Chromium."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

import shardwright as sw
from models import real, tiny
from shardwright.formats.plans import Plan
from shardwright.sharding.mesh import Mesh
from tests.partitioning.test_control import LOOP
from tests.support import parse, shardwright
from tests.validation import faults

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)


def data_of(page):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page, re.DOTALL)[1])


def in_browser(page, script, folder):
    """What a function's body returns, run in the page once that has loaded."""
    if CHROMIUM is None:
        pytest.skip("needs Chromium")
    probe = f"""<script>
        const text = (id) => byId(id).textContent;
        const count = (query) => document.querySelectorAll(query).length;
        const find = (query) => {{
            byId("search").value = query;
            byId("search").dispatchEvent(new KeyboardEvent("keydown", {{ key: "Enter" }}));
        }};
        document.body.dataset.result = JSON.stringify((() => {{ {script} }})());
    </script></body>"""
    (folder / "probe.html").write_text(page.replace("</body>", probe), encoding="utf-8")
    flags = [
        *("--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"),
        *("--disable-component-update", "--disable-sync", "--disable-quic"),
        *("--window-size=1400,900", f"--user-data-dir={folder / 'profile'}", "--dump-dom"),
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    command = [CHROMIUM, *flags, (folder / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    return json.loads(html.unescape(re.search(r'<body data-result="(.*?)"', dom)[1]))


def test_a_split_model_is_folded_and_explained(tmp_path):
    model = tiny.transformer(layers=4)
    options = {"mesh": {"tp": 2}, "shard": {"*.mlp.up.weight": "_, tp"}}
    page = sw.report(model, against=model, **options)
    assert not re.search(r"https?://|src=|href=", page)
    seen = in_browser(
        page,
        """const folded = view.boxes.length;
        find("layers.2.mlp.down.weight");
        const found = { details: text("details"), graph: text("graph") };
        found.shares = count(".mesh rect");
        byId("fold").click();
        return { ...found, folded, all: view.boxes.length, memory: count("#memory .bar"),
                 collectives: count("#collectives tr"), errors: count("#errors polyline") };""",
        tmp_path,
    )
    assert seen["folded"] < seen["all"] / 2
    assert "× 4" in seen["graph"] and "layer 3" in seen["graph"]
    assert "tp=1 [128:256, :]" in seen["details"]
    assert "layers.2.mlp.up.weightThe plan annotates it." in seen["details"]
    assert [seen[key] for key in ("shares", "memory", "collectives", "errors")] == [2, 2, 4, 1]


def test_a_folder_needs_no_source_and_shows_a_fault_against_one(tmp_path):
    sw.save(tiny.transformer(), tmp_path / "model.onnx")
    folder, out = tmp_path / "parts", tmp_path / "page.html"
    parts = sw.partition(tmp_path / "model.onnx", devices=2)
    parts.save(folder)
    assert shardwright("report", folder, "-o", out, "--json").json["output"] == str(out)
    data = data_of(out.read_text(encoding="utf-8"))
    drawn = [node["op"] for node in data["nodes"] if node["kind"] == "collective"]
    assert drawn == [step.kind for step in parts.collectives]
    (weight,) = [value for value in data["values"] if value["name"] == "layers.0.mlp.up.weight"]
    assert weight["type"] == "float32[64, 256]"
    assert data["pictures"][weight["picture"]]["ranges"][1] == [[[0, 64]], [[128, 256]]]

    assert shardwright("report", folder, "-o", out).code == 2
    assert shardwright("report", folder, "-o", folder / "manifest.json", "--force").code == 2
    place = faults.stored_weights(folder, 1)["layers.1.mlp.up.weight"]
    with faults.overwritten(place, bytes(place[2])):
        page = sw.report(folder, against=tmp_path / "model.onnx")
    seen = in_browser(
        page, 'return [text("errors"), count(".diverges"), count("circle")];', tmp_path
    )
    assert "on device 1" in seen[0] and seen[1:] == [1, 1]


def test_names_stay_text(tmp_path):
    name = "</script><img src=x onerror=alert(1)><!--{{7*7}}"
    model = parse("(float[2] x) => (float[2] y) { y = Relu(x) }")
    model.graph.name = model.graph.node[0].output[0] = model.graph.output[0].name = name
    seen = in_browser(sw.report(model), 'return [count("img"), text("details")];', tmp_path)
    assert seen[0] == 0 and name in seen[1]


def test_only_what_is_in_view_is_drawn_of_10_000_nodes(tmp_path):
    steps = "".join(f"v{i + 1} = LeakyRelu<alpha={i}.0>(v{i})\n" for i in range(10_000))
    page = sw.report(parse(f"(float[2] v0) => (float[2] v10000) {{ {steps} }}"))
    seen = in_browser(
        page,
        """const start = performance.now();
        layOut();
        find("v9000");
        const chosen = document.querySelector(".chosen title").textContent;
        return [view.boxes.length, count(".node"), chosen, performance.now() - start];""",
        tmp_path,
    )
    print(f"laid out, searched and drawn in {seen[3]:.0f} ms")
    assert seen[0] == 10_000 and seen[1] < 50 and seen[2].startswith("v9000")


def folder_page(model, folder, **options):
    parts = sw.partition(model, **options)
    parts.save(folder / "parts")
    page = sw.report(folder / "parts")
    drawn = [node["op"] for node in data_of(page)["nodes"] if node["kind"] == "collective"]
    assert sorted(drawn) == sorted(step.kind for step in parts.collectives)
    return page


def test_a_pipeline_shows_its_sends_and_where_a_weight_is(tmp_path):
    shard = {"*.up.weight": "_, (256:tp[200,56])", "input_ids": "dp, _"}
    plan = Plan(Mesh.of("pp=2,dp=2,tp=2"), shard, {"layers.1.*": 1})
    page = folder_page(tiny.transformer(layers=3), tmp_path, plan=plan)
    assert data_of(page)["repeats"]
    script = 'find("layers.1.mlp.up.weight"); return [text("details"), count(".mesh svg")];'
    details, devices = in_browser(page, script, tmp_path)
    assert devices == 4 and "pp=1 dp=1 tp=1 [:, 200:256]" in details and "pp=0" not in details


def test_the_body_of_a_loop_with_collectives_is_drawn_between_its_ends(tmp_path):
    model = parse(LOOP, up=(6, 10), down=(10, 6))
    page = folder_page(model, tmp_path, mesh="tp=2", shard={"up": "_, tp"})
    script = "return view.boxes.sort((a, b) => a.row - b.row).map((b) => nodes[b.members[0]].op);"
    ops = in_browser(page, script, tmp_path)
    assert ops.index("Loop") < ops.index("all_reduce") < ops.index("End of Loop")


def test_a_picture_of_a_huge_factored_dimension():
    model = parse("(float[n,12] x) => (float[n,12] y) { y = Relu(x) }")
    options = {"mesh": "dp=2,tp=2", "shard": {"x": "dp, (3, 2:tp, 2)"}, "dims": {"n": 10**12}}
    last = data_of(sw.report(model, **options))["pictures"][0]["ranges"][3]
    assert last == [[[5 * 10**11, 10**12]], [[2, 4], [6, 8], [10, 12]]]


def test_an_error_that_is_not_finite_is_shown(tmp_path):
    text = "(float[9] x) => (float[9] y) {{ a = {}(x) b = Sqrt(a) y = Neg(b) }}"
    page = sw.report(parse(text.format("Neg")), against=parse(text.format("Abs")))
    script = 'return [text("errors"), document.querySelector("polyline").points.length];'
    verdict, points = in_browser(page, script, tmp_path)
    assert "failed" in verdict and points == 3


def test_a_model_without_nodes(tmp_path):
    page = sw.report(parse("(float[2] x) => (float[2] x) {}"))
    assert "float32[2]" in in_browser(page, 'return text("details");', tmp_path)


@pytest.mark.real
@pytest.mark.parametrize("name", ["minilm", "smollm2-int4", "piper", "silero"])
def test_real_folders(tmp_path, name):
    page = folder_page(real.path(name), tmp_path, devices=2)
    assert in_browser(page, 'return count(".node");', tmp_path) > 0
