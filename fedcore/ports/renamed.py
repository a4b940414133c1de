"""The earlier names of public classes. They go on working; docs/extending.md lists them too."""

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

for module, names in RENAMED.items():
    for old, new in names.items():
        setattr(module, old, getattr(module, new))

# These began on `Stage`, whose subclasses may still override them and call `super()`.
for hook in ("seals", "sealed", "brief", "answer"):
    setattr(stage.Stage, hook, vars(stage.InteractiveStage)[hook])
