from itertools import combinations

import pytest

from fedcore.privacy.secure import shamir


@pytest.mark.parametrize("secret", [bytes(32), b"\xff" * 32, bytes(range(32))])
def test_a_threshold_of_shares_gives_the_secret_and_fewer_do_not(secret):
    shares = shamir.split(secret, [1, 2, 5, 9, 1000], 3)
    for count in (1, 2, 3, 4):
        for holders in combinations(shares, count):
            assert (shamir.join({h: shares[h] for h in holders}) == secret) == (count >= 3)
