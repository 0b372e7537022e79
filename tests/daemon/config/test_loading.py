"""config.yaml as administrators write it, and the message for each error."""

import json
from datetime import timedelta

import pytest

from daemon.config.loading import ConfigError
from daemon.workflows.registry import get_config_type, load_node_config
from tests.support.requirements import REPOSITORY_ROOT

VALID_CONFIG = """\
node: {ae_title: REGFUSE, port: 11112}
peers:
  tps: {ae_title: TPS, host: 127.0.0.1, port: 11113}
  ct: {ae_title: CT, host: 127.0.0.0/24}
routes:
  - name: head
    inputs:
      fixed: {modality: CT, from: ct}
      moving: {modality: MR, weighting: [T1, T2]}
    quiet: 30s
    send:
      tps: [deformed_mr]
"""


@pytest.fixture
def load_text(tmp_path):
    def load_text(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return load_node_config(tmp_path / "config.yaml")

    return load_text


def test_the_shipped_config_is_valid_and_on_loopback():
    config = load_node_config(REPOSITORY_ROOT / "config.yaml")
    sections = (config.node, config.http, config.console, *config.peers.values())
    assert {section.host for section in sections} == {"127.0.0.1"}


def test_the_published_schema_and_the_manual_are_current():
    schema = get_config_type().model_json_schema()
    assert json.loads((REPOSITORY_ROOT / "docs/config.schema.json").read_text()) == schema
    manual = "".join(
        (REPOSITORY_ROOT / f"docs/{page}.md").read_text() for page in ("configuration", "quality", "liver")
    )
    keys = {key for section in (schema, *schema["$defs"].values()) for key in section.get("properties", ())}
    assert [key for key in keys if f"`{key}`" not in manual] == []


@pytest.mark.parametrize("title", ["NO", "0123", "1e3", "on", "12:30", "NULL"])
def test_an_ae_title_stays_text(load_text, title):
    assert load_text(VALID_CONFIG.replace("REGFUSE", title)).node.ae_title == title


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_windows_gives_the_same_config(load_text, encoding):
    assert load_text(VALID_CONFIG.replace("\n", "\r\n"), encoding) == load_text(VALID_CONFIG)


def test_secrets_come_from_the_environment_and_paths_are_relative_to_the_file(load_text, monkeypatch, tmp_path):
    monkeypatch.setenv("TOKEN", "s3cret")
    config = load_text(
        VALID_CONFIG.replace(
            "routes:", '  web: {dicomweb: "http://127.0.0.1/w", authorization: "Bearer ${TOKEN}"}\nroutes:'
        )
    )
    assert config.peers["web"].authorization.get_secret_value() == "Bearer s3cret"
    assert "s3cret" not in config.model_dump_json()
    assert config.node.data_directory == tmp_path / "data"


def test_letter_case_units_and_merge_keys_are_accepted(load_text):
    config = load_text(
        VALID_CONFIG.replace("tps: {", "tps: &tps {")
        .replace("{ae_title: CT, host: 127.0.0.0/24}", "{<<: *tps, ae_title: CT}")
        .replace("30s", "2 Min")
        .replace("[T1, T2]", "t2")
    )
    assert config.peers["ct"].ae_title == "CT"
    assert config.peers["ct"].port == 11113
    assert config.routes[0].quiet_time == timedelta(minutes=2)
    assert config.routes[0].inputs.moving.weighting == ("T2",)


def test_the_settings_of_a_route_have_the_keys_that_commissioning_records_store(load_text):
    assert load_text(VALID_CONFIG).routes[0].get_settings() | {"fusion": None} == {
        "workflow": "head",
        "inputs.contours": None,
        "deformable": "iterative",
        "gate.enabled": True,
        "gate.min_brain_overlap_ml": 150,
        "gate.min_brain_detail": 0.015,
        "gate.max_mirror_share": 0.8,
        "gate.max_rival_share": 0.9,
        "gate.max_mean_displacement_mm": 4,
        "gate.max_displacement_mm": 10,
        "gate.min_jacobian": 0.6,
        "gate.max_jacobian": 1.6,
        "gate.max_inverse_consistency_mm": 3,
        "gate.max_information_loss": 0.05,
        "gate.max_target_shift_mm": 7,
        "gate.max_target_volume_change": 0.25,
        "fusion": None,
        "pixels": "fixed",
        "eyes": False,
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("quiet", "quite", 'line 10: routes.quite: unknown key; did you mean "quiet"'),
        ("from: ct", "form: ct", 'line 8: .*did you mean "from"'),
        ("from: ct", "from: ", "line 8: .*needs a value"),
        ("from: ct", "from: ct2", 'line 8: .*no peer "ct2"; did you mean "ct"'),
        ("30s", "30", "line 10: .*a number and a unit"),
        ("30s", "30s\n    quiet: 1s", "line 11: .*already on line 10"),
        ("deformed_mr", "deformed", 'line 12: .*did you mean "deformed_mr"'),
        ("      tps:", "      ct:", 'line 12: .*"ct" needs a port'),
        ("11112", "111120", "line 1: node.port"),
        ("REGFUSE", "A_TITLE_THAT_IS_TOO_LONG", "1 to 16"),
        ("REGFUSE", '"${NOT_SET_ANYWHERE}"', "NOT_SET_ANYWHERE is not set"),
        ("127.0.0.0/24", "127.0.0.300", "line 4: peers.ct.host"),
        ("    quiet", "\tquiet", "line 10: .*spaces, not tabs"),
        ("quiet: 30s", "fusion: {wavelet: harr}", 'line 10: .*did you mean "haar"'),
        ("quiet: 30s", "gate: {min_jacobain: 1}", 'did you mean "min_jacobian"'),
        ("from: ct", "tags: {Manufactuer: x}", 'did you mean "Manufacturer"'),
        ("from: ct", "description: '('", "not a regular expression"),
        ("quiet: 30s", "deformable: network\n    model: config.yaml", "line 11: .*not a regfuse model"),
        ("routes:", "console: {host: 0.0.0.0}\nroutes:", "line 5: console: .*needs a certificate"),
        ("routes:", "workers: {dask: 'tcp://127.0.0.1:8786'}\nroutes:", "line 5: .*expected tls://"),
        (
            "routes:",
            "workers: {dask: 'tls://127.0.0.1:8786'}\nroutes:",
            "line 5: .*dask and tls must be given together",
        ),
        ("quiet: 30s", "workflow: liver-ultrasound", 'line 9: .*takes US here\n.*no output "deformed_mr"'),
        ("quiet: 30s", "search: {cost: cacd}", "line 10: routes.search: the head workflow has no such setting$"),
        ("quiet: 30s", "gate: {min_vein_match: 0}", "line 10: .*no such setting"),
        ("quiet: 30s", "workflow: Haed", 'line 10: routes.workflow: "haed" is not allowed; did you mean "head"'),
        ("quiet: 30s", "deformable: netwrok", 'line 10: .*did you mean "network"'),
        ("quiet: 30s", "model: config.yaml", 'line 10: .*"iterative" uses no model'),
        ("quiet: 30s", "quiet_time: 30s", 'line 10: .*unknown key; did you mean "quiet"'),
        ("deformed_mr", "dose", 'line 11: .*needs "dose: {}"'),
        ("  - name", "  - 7\n  - name", 'line 6: routes: expected "key: value"'),
        ("30s", "&loop [*loop]", "nested"),
        ("30s", "[" * 5000, "nested"),
    ],
)
def test_an_error_is_reported_with_its_line_number(load_text, old, new, message):
    with pytest.raises(ConfigError, match=message):
        load_text(VALID_CONFIG.replace(old, new))


def test_the_expansion_of_aliases_is_limited(load_text):
    lines = ["a0: &a0 [x, x, x, x, x, x]"] + [
        f"a{index}: &a{index} [{f'*a{index - 1}, ' * 9}x]" for index in range(1, 12)
    ]
    with pytest.raises(ConfigError, match="at most"):
        load_text("\n".join(lines))
