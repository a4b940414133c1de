"""The manifest, against Kubernetes' published schemas. No cluster is started."""

import pytest
import yaml
from kubernetes_validate import ValidationError, validate

from bench.sandbox import ROOT, finish
from fedcore import events, open_run


@pytest.fixture
def manifest():
    text = (ROOT / "docs/examples/cluster/job.yaml").read_text()
    return {each["kind"]: each for each in yaml.safe_load_all(text)}


@pytest.mark.parametrize("version", ["1.31", "1.35"])
def test_it_fits_the_schema(manifest, version):
    for resource in manifest.values():
        validate(resource, version, strict=True)
    manifest["Job"]["spec"]["completionsMode"] = "Indexed"
    with pytest.raises(ValidationError, match="completionsMode"):
        validate(manifest["Job"], version, strict=True)


def test_its_command_and_variables_join_the_pods(manifest, sandbox):
    """Each pod is a process here, with the variables and names that Kubernetes would give it."""
    job, service = manifest["Job"], manifest["Service"]
    spec, template = job["spec"], job["spec"]["template"]
    assert template["spec"]["subdomain"] == service["metadata"]["name"]
    assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()
    assert spec["completionMode"] == "Indexed"
    assert spec["parallelism"] == spec["completions"]

    (container,) = template["spec"]["containers"]
    given = {each["name"]: each.get("value", job["metadata"]["name"]) for each in container["env"]}
    command = [word.replace("/runs", str(sandbox.home)) for word in container["command"]]
    pods = [
        sandbox.start(
            *command,
            *("--rounds", 2, "--model", "linear"),
            **given,
            JOB_COMPLETION_INDEX=str(index),
            KUBERNETES_SERVICE_HOST="127.0.0.1",
        )
        for index in range(spec["completions"])
    ]
    assert ["accuracy" in finish(pod) for pod in pods] == [True, False]
    with open_run(sandbox.home / "fedcore") as store:
        assert {each.worker for each in store.events(events.UpdateAccepted)} == {0, 1}
        assert store.last(events.RunStarted).context["kubernetes_job"] == "fedcore"
