from bench.hospitals import compare


def test_federating_beats_the_average_hospital_and_matches_pooling(data_dir):
    files = sorted((data_dir / "heart-disease").glob("*.data"))
    overall = {name: by_site["all"] for name, by_site in compare(files, rounds=10, seed=0).items()}
    federated, pooled = overall.pop("federated"), overall.pop("pooled")
    assert len(overall) == 4
    # One seed has 184 test rows, too few to rank the best hospital; the benchmark takes ten.
    assert federated > sum(overall.values()) / 4 + 2
    assert abs(federated - pooled) < 3
