"""The earlier names of classes in `fedcore.ports`. They go on working.

| Module | Earlier name | Name |
| --- | --- | --- |
| `stage` | `Visit`, `Receipt`, `Server` | `ClientContext`, `ReceiveContext`, `ServerContext` |
| `plan` | `Pacing`, `Lineup`, `Strategy` | `CohortScheduler`, `Cohort`, `StrategyLike` |
| `policy` | `Draw` | `SampleRequest` |
| `executor` | `Terms`, `Setup`, `Venue` | `ProtocolConfig`, `WorkerConfig`, `ClusterInfo` |
| `executor` | `Ending`, `Donor` | `FinalState`, `SupportsZeroCopy` |
| `executor` | `Farewell` | `SupportsFinish` |

A plain `Stage` may also still define `seals`, `sealed`, `brief` and `answer`, which now belong to
`InteractiveStage`.
"""

from fedcore.ports import executor, plan, policy, stage

RENAMED = {
    stage: {"Visit": "ClientContext", "Receipt": "ReceiveContext", "Server": "ServerContext"},
    plan: {"Pacing": "CohortScheduler", "Lineup": "Cohort", "Strategy": "StrategyLike"},
    policy: {"Draw": "SampleRequest"},
    executor: {
        "Terms": "ProtocolConfig",
        "Setup": "WorkerConfig",
        "Venue": "ClusterInfo",
        "Ending": "FinalState",
        "Donor": "SupportsZeroCopy",
        "Farewell": "SupportsFinish",
    },
}
"""For each module, its earlier names and what they are called now."""

for module, names in RENAMED.items():
    for old, new in names.items():
        setattr(module, old, getattr(module, new))

# These began on `Stage`, whose subclasses may still override them and call `super()`.
for hook in ("seals", "sealed", "brief", "answer"):
    setattr(stage.Stage, hook, vars(stage.InteractiveStage)[hook])
