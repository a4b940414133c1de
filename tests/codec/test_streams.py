import io
import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fedcore.codec import decode, encode, read, write
from fedcore.errors import CodecError
from tests.codec.samples import assert_same, model, weights


@pytest.fixture(scope="module")
def update():
    tensors, base = model()
    return tensors, base, encode(tensors, base)


def test_a_file_holds_what_encode_returns(update, tmp_path):
    tensors, base, data = update
    with (tmp_path / "update").open("wb") as file:
        assert write(file, tensors, base, threads=2) == len(data)
    assert len({data, (tmp_path / "update").read_bytes()}) == 1


def test_messages_follow_each_other_on_an_unbuffered_socket(update):
    tensors, base, _ = update
    near, far = socket.socketpair()
    near.settimeout(120)  # with a timeout, a send takes only what fits

    def send():
        with near, near.makefile("wb", buffering=0) as file:
            for _ in range(2):
                write(file, tensors, base, threads=2)
            file.write(b"after")

    with ThreadPoolExecutor() as pool, far, far.makefile("rb", buffering=0) as file:
        sending = pool.submit(send)
        assert_same(read(file, base, threads=2), tensors)
        assert_same(read(file, base, names=["bias"]), {"bias": tensors["bias"]})
        assert file.read() == b"after"
        sending.result()


def test_one_tensor_is_read_without_the_rest(update):
    class Counting(io.BytesIO):
        count = 0

        def read(self, size):
            self.count += size
            return super().read(size)

    tensors, base, data = update
    file = Counting(data)
    assert_same(read(file, base, names=["mask"], max_bytes=450), {"mask": tensors["mask"]})
    assert file.count < 2000 and file.tell() == len(data)
    chosen = decode(data, base, names=["nothing", "head"])
    assert_same(chosen, {name: tensors[name] for name in ("head", "nothing")})
    with pytest.raises(CodecError, match=r"no tensor 'tail'.*'head'"):
        decode(data, base, names=["tail"])


def test_memory_is_bounded_by_a_few_chunks(tmp_path):
    tensors = {"w": weights(2**18).repeat(96)}
    tracemalloc.start()
    try:
        with (tmp_path / "big").open("wb") as file:
            write(file, tensors, threads=1)
        writing = tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        with (tmp_path / "big").open("rb") as file:
            read(file, threads=1)
        reading = tracemalloc.get_traced_memory()[1] - tensors["w"].nbytes
    finally:
        tracemalloc.stop()
    assert writing < 16 * 2**20 and 0 < reading < 24 * 2**20


@pytest.mark.parametrize("threads", [1, 3])
def test_a_full_disk_ends_the_call_with_its_own_error(update, threads):
    class Full(io.BytesIO):
        def write(self, data):
            if self.tell() > 100_000:
                raise OSError(28, "No space left on device")
            return super().write(data)

    with pytest.raises(OSError, match="No space"):
        write(Full(), *update[:2], threads=threads)


def test_a_file_may_itself_encode():
    class Busy(io.BytesIO):
        def write(self, data):
            encode({"other": torch.ones(5000)})
            return super().write(data)

    tensors, file = {"w": weights(5000)}, Busy()
    write(file, tensors)
    assert_same(decode(file.getvalue()), tensors)


@pytest.mark.parametrize("file", ["weights.fct", io.StringIO()])
def test_paths_and_text_files_are_refused(file):
    with pytest.raises(CodecError, match="'wb'"):
        write(file, {})
    with pytest.raises(CodecError, match="'rb'"):
        read(file)
