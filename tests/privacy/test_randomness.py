import numpy as np
import pytest
import torch
from scipy import stats

from fedcore.errors import InvalidInput
from fedcore.privacy.primitives import Keystream, agree, decrypt, encrypt, public_key
from fedcore.privacy.randomness import KeyDeriver, coin_flips, with_noise

KEY = bytes(range(32))


def test_the_keystream_is_aes_256():
    # The block of zeros under the key of zeros, and then the block 1.
    assert Keystream(bytes(32)).words(4).tobytes().hex() == (
        "dc95c078a2408989ad48a21492842087530f8afbc74536b9a963b4f1c4cb738b"
    )


def test_noise_is_gaussian_and_independent():
    noise = with_noise(torch.zeros(200_001), 3.0, Keystream(KEY)).double().numpy() / 3
    assert stats.kstest(noise, "norm").pvalue > 0.01
    assert abs(stats.kurtosis(noise)) < 0.05
    for values in (noise, noise**2 - 1):
        correlation = np.fft.irfft(np.abs(np.fft.rfft(values, 2**19)) ** 2)
        assert np.abs(correlation[1:]).max() < 0.015 * correlation[0]


def test_both_parts_of_a_complex_number_get_the_whole_noise():
    noised = with_noise(torch.zeros(20_000, dtype=torch.complex64), 2.0, Keystream(KEY))
    assert [noised.real.std(), noised.imag.std()] == pytest.approx([2, 2], rel=0.03)


def test_coin_flips_are_binomial_and_uniform():
    stream = Keystream(KEY)
    counts = [len(coin_flips(stream, 100, 0.2)) for _ in range(3000)]
    assert (np.mean(counts), np.var(counts)) == pytest.approx((20, 16), rel=0.07)
    places = np.array(coin_flips(stream, 100_000, 0.05))
    assert stats.kstest(places / 100_000, "uniform").pvalue > 0.01


def test_keys_repeat_only_with_the_same_secret_purpose_and_values():
    one, two = {"w": torch.ones(2)}, {"w": torch.full((2,), 2.0)}
    ring = KeyDeriver(KEY)
    assert ring.key_for(one, "noise", 1) == KeyDeriver(KEY).key_for(one, "noise", 1)
    keys = [
        ring.key_for(one, "noise", 1),
        ring.key_for(two, "noise", 1),
        ring.key_for(one, "noise", 2),
        ring.key_for(one, "other", 1),
        KeyDeriver(KEY[::-1]).key_for(one, "noise", 1),
        *(KeyDeriver().key_for(one, "noise", 1) for _ in range(2)),
    ]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("key", [b"", "hunter2", 42])
def test_a_guessable_key_is_refused(key):
    with pytest.raises(InvalidInput, match="at least 16 secret bytes"):
        KeyDeriver(key)


def test_an_envelope_opens_only_unchanged_and_for_its_address():
    other = KEY[::-1]
    sealed = encrypt(agree(KEY, public_key(other), b"test"), b"share", b"1 to 2")
    key = agree(other, public_key(KEY), b"test")
    assert decrypt(key, sealed, b"1 to 2") == b"share"
    assert decrypt(key, sealed, b"2 to 1") is None
    assert decrypt(key, sealed[:-1] + bytes([sealed[-1] ^ 1]), b"1 to 2") is None
    assert decrypt(key, b"", b"1 to 2") is None
    assert decrypt(agree(other, public_key(KEY), b"else"), sealed, b"1 to 2") is None
