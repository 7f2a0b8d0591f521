"""A real Prometheus scrapes a fleet with the shipped configuration, and runs every shipped query."""

import contextlib
import json
import re
import shutil
import subprocess
import urllib.error
import urllib.parse
import urllib.request

import yaml

from astraray import folders
from astraray.runtimes.conda import fetch_program
from astraray_ops.local_layout import free_ports
from tests.docs.test_pages import anchors
from tests.fleet.homes import REPOSITORY, family, kill, until
from tests.fleet.probes import serving

MONITORING = REPOSITORY / "ops/monitoring"
RULES = [rule for group in yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"] for rule in group["rules"]]
PANELS = json.loads((MONITORING / "grafana.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]
OF_PROVIDERS = {"astraray_provider_pods", "astraray_provider_troubled", "astraray_provider_connected"}


def program(name):
    return fetch_program("prometheus", name, folders.cache())


def names_in(text):
    return set(re.findall(r"astraray_\w+", text))


class Prometheus:
    def __init__(self, fleet):
        folder = shutil.copytree(MONITORING, fleet.folder / "monitoring")
        (config := folder / "prometheus.yml").write_text(config.read_text().replace("15s", "1s"))
        groups = {role: [] for role in ("server", "agent")}
        for file in fleet.folder.glob("local/*/metrics"):
            groups["server" if file.parent.name == "server" else "agent"].append(file.read_text())
        groups["gateway"] = [fleet.gateway.url.removeprefix("http://")]
        targets = [{"labels": {"job": f"astraray-{role}"}, "targets": them} for role, them in groups.items()]
        (folder / "targets.json").write_text(json.dumps(targets))
        self._address = f"127.0.0.1:{free_ports()}"
        flags = f"--config.file={config}", f"--web.listen-address={self._address}"
        fleet.start(*flags, program=[program("prometheus")], stderr=subprocess.DEVNULL)

    def ask(self, path, **query):
        with urllib.request.urlopen(f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(query)}") as reply:
            return json.load(reply)["data"]

    def value(self, query):
        with contextlib.suppress(urllib.error.URLError):
            return sum(float(it["value"][1]) for it in self.ask("query", query=query)["result"])
        return 0


def test_prometheus_sees_requests_an_eviction_and_core_time(local, probe):
    local.up("--nodes", 3, "--cpus", 1)
    prometheus, app = Prometheus(local), probe.deploy(local, scale={"clusters": 2})
    until(lambda: prometheus.value("up") == prometheus.value("astraray_ready") == 5)
    until(lambda: local.gateway.post("probe").status == 200)
    assert local.gateway.post("probe", {"raise": "no"}, {"X-Request-Id": "chosen"}).status == 500
    assert local.gateway.post("invented").status == 404
    clusters = serving(app, 2)
    held = app.submit({"hold": "gate", "attempts": 1})
    kill(family(local.pids[probe.entered("gate").node]))
    assert held.result()["attempt"] == 2

    for query, value in {
        'astraray_requests_total{app="probe",code="app_error"}': 1,
        'astraray_nodes{state="ready"}': 2,
        'astraray_nodes{state="lost"}': 1,
        'astraray_evictions_total{cause="lost"}': 1,
        'astraray_recovery_seconds_count{app="probe",cause="lost"}': 1,
        'astraray_recovery_seconds_sum{cause="lost"} > bool 10': 1,
        'astraray_app_cores{app="probe",tier="cheap"}': 2,
        'astraray_app_core_seconds_total{tier="cheap"} > bool 10': 1,
        "astraray_claims_tried_total": 3,
    }.items():
        until(lambda query=query, value=value: prometheus.value(query) == value)

    series = prometheus.ask("series", **{"match[]": '{__name__=~"astraray_.*"}'})
    values = {value for labels in series for value in labels.values()}
    assert values.isdisjoint({"invented", "chosen", *local.pids.keys() - {"etcd"}, *(it.id for it in clusters)})
    exported = {labels["__name__"] for labels in series} | OF_PROVIDERS
    assert names_in(json.dumps([RULES, QUERIES])) <= exported
    families = {re.sub("_(bucket|sum|count)$", "", name) for name in exported}
    listed = re.findall(
        r"`(\w+)`", "".join(re.findall(r"^\| `[^|]+", (REPOSITORY / "docs/metrics.md").read_text(), re.M))
    )
    assert {f"astraray_{name}" for name in listed} == families

    loaded = [rule for group in prometheus.ask("rules")["groups"] for rule in group["rules"]]
    assert [rule["health"] for rule in loaded] == ["ok"] * len(RULES)
    assert not [rule["name"] for rule in loaded if rule["state"] == "firing"]
    for query in QUERIES:
        filled = re.sub(r"\$(pool|app)", ".*", re.sub(r"\$__\w+", "1m", query))
        assert prometheus.ask("query", query=filled)["resultType"] == "vector"
    local.up()


def test_each_alert_fires_on_its_trouble_and_links_to_a_runbook(tmp_path):
    troubles = yaml.load((REPOSITORY / "tests/observing/troubles.yml").read_text(), yaml.BaseLoader)
    assert troubles.keys() == {rule["alert"] for rule in RULES}
    tests = [
        {
            "name": alert,
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{alert}",alertstate="firing"}})',
                    "eval_time": "20m",
                    "exp_samples": [{"labels": "{}", "value": 1}],
                }
            ],
        }
        for alert, series in troubles.items()
    ]
    (tmp_path / "tests.yml").write_text(json.dumps({"rule_files": [str(MONITORING / "alerts.yml")], "tests": tests}))
    done = subprocess.run(
        [program("promtool"), "test", "rules", tmp_path / "tests.yml"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for rule in RULES:
        page, _, anchor = rule["annotations"]["runbook_url"].partition("#")
        assert anchor in {"", *anchors(REPOSITORY / page)}, rule["alert"]
