"""What a dry plan's script can reach. The Hub and every other service is a mock on loopback."""

import hashlib
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from parity import run_python

COMMIT = "c" * 40


class Mock(BaseHTTPRequestHandler):
    """Serves each file's name as its content, and `large.bin` by way of another host's name."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        name = self.path.rpartition("/")[2]
        self.server.seen.append((self.command, self.path, self.headers["Authorization"]))
        moves = name == "large.bin" and "/resolve/" in self.path
        self.send_response(302 if moves else 200)
        if moves:
            self.send_header("Location", f"http://localhost:{self.server.server_port}/cdn/{name}")
            self.send_header("X-Linked-Size", str(len(name)))
        etag = (hashlib.sha256 if moves else hashlib.sha1)(name.encode()).hexdigest()
        self.send_header("X-Linked-Etag" if moves else "ETag", f'"{etag}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", str(0 if moves else len(name)))
        self.end_headers()
        if self.command != "HEAD" and not moves:
            self.wfile.write(name.encode())

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Mock) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def plan(hub, tmp_path):
    def run(source, *options, **variables):
        (tmp_path / "train.py").write_text(source)
        (tmp_path / "cache").mkdir(exist_ok=True)
        command = ["-m", "torchtpu", "plan", "--tpu=v6e-1", "--estimator=model", "--dry", *options]
        variables |= {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": "cache", "HF_TOKEN": "made-up"}
        variables |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0", "MOCK": hub.url}
        result = run_python(*command, "train.py", cwd=tmp_path, **variables)
        assert "every step has run" in result.stdout, result.stdout + result.stderr
        return result

    return run


def files_in(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(f.relative_to(folder)): (f.read_text(), f.stat().st_mode) for f in files}


@pytest.mark.slow
def test_a_dry_plan_downloads_and_harms_nothing(plan, hub, tmp_path):
    script = """if True:
        import os, socket, subprocess, sys, urllib.request, pytest, torch
        from pathlib import Path
        from huggingface_hub import HfApi, hf_hub_download

        for name in ("large.bin", "config.json", "old.bin"):
            assert Path(hf_hub_download("a/b", name)).read_text() == name
        fetch = "import huggingface_hub as hub; hub.hf_hub_download('a/b', 'by_child.txt')"
        subprocess.run([sys.executable, "-c", fetch], check=True)

        weights = torch.ones(2, device="tpu")
        for file in ("cache/best.pt", *(hf_hub_download("a/b", n) for n in ("old.bin", "new.bin"))):
            torch.save(weights, file)
        with open("cache/best.pt") as saved, open("train.py") as real:
            assert saved.read() == ""
            os.fchmod(real.fileno(), 0)
        for program in (["chmod", "0"], ["touch"], ["rm"], ["truncate", "-s0"]):
            assert subprocess.run([*program, "cache/best.pt"], capture_output=True).returncode

        with pytest.raises(Exception, match="add --network"):
            HfApi().upload_file(path_or_fileobj=bytes(9), path_in_repo="large.bin", repo_id="a/b")
        with pytest.raises(Exception, match="add --network"):
            HfApi().delete_repo("a/b")
        post = "import os, urllib.request; urllib.request.urlopen(os.environ['MOCK'], b'0')"
        with pytest.raises(OSError, match="refused"):
            exec(post)
        assert subprocess.run([sys.executable, "-c", post], capture_output=True).returncode
        with pytest.raises(OSError):
            socket.socket(type=socket.SOCK_DGRAM).sendto(b"", ("127.0.0.1", int(os.environ["UDP"])))
        with pytest.raises(ConnectionRefusedError):
            socket.socket(socket.AF_UNIX).connect(os.environ["AGENT"])
        print("every step has run")
    """
    repository = tmp_path / "cache" / "models--a--b"
    snapshot = repository / "snapshots" / COMMIT
    for folder in (snapshot, repository / "blobs"):
        folder.mkdir(parents=True)
    blob = f"blobs/{hashlib.sha1(b'old.bin').hexdigest()}"
    (repository / blob).write_text("old.bin")
    (snapshot / "old.bin").symlink_to(f"../../{blob}")
    (tmp_path / "cache" / "best.pt").write_text("a week of training")
    before = files_in(tmp_path / "cache")
    with socket.socket(type=socket.SOCK_DGRAM) as udp, socket.socket(socket.AF_UNIX) as agent:
        udp.bind(("127.0.0.1", 0))
        agent.bind(str(tmp_path / "agent"))
        agent.listen()
        result = plan(script, UDP=str(udp.getsockname()[1]), AGENT=agent.getsockname())

    assert f"127.0.0.1 port {hub.server_port} refused" in result.stderr
    assert {method for method, *_ in hub.seen} == {"GET", "HEAD"}
    assert ("GET", "/cdn/large.bin", None) in hub.seen
    assert ("HEAD", "/a/b/resolve/main/config.json", "Bearer made-up") in hub.seen
    assert not [path for method, path, _ in hub.seen if method == "GET" and "old.bin" in path]
    assert before.items() <= files_in(tmp_path / "cache").items()
    assert (tmp_path / "train.py").stat().st_mode & 0o400
    kept = ("large.bin", "config.json", "old.bin", "by_child.txt")
    assert {file.name: file.read_text() for file in snapshot.iterdir()} == {n: n for n in kept}
    assert (repository / "refs" / "main").read_text() == COMMIT
    assert sorted(each.name for each in repository.parent.iterdir()) == ["best.pt", repository.name]


@pytest.mark.slow
def test_the_processes_of_a_dry_plan_reach_each_other(plan):
    script = """if True:
        import multiprocessing, subprocess, sys, torch, torch.distributed as dist
        store = dist.TCPStore("127.0.0.1", 0, 2, is_master=True, wait_for_workers=False)
        other = subprocess.Popen([sys.executable, "-c", f'''if True:
            import torch, torch.distributed as dist
            store = dist.TCPStore("127.0.0.1", {store.port}, 2)
            dist.ProcessGroupGloo(store, 1, 2).allreduce([torch.ones(1)]).wait()
        '''])
        dist.ProcessGroupGloo(store, 0, 2).allreduce([total := torch.ones(1)]).wait()
        assert (total.item(), other.wait()) == (2, 0)
        with multiprocessing.Manager() as manager:
            assert list(manager.list([1])) == [1]
        assert len(list(torch.utils.data.DataLoader(torch.ones(2, 2), num_workers=1))) == 2
        print("every step has run")
    """
    assert "refused" not in plan(script).stderr


@pytest.mark.slow
def test_the_network_option_lets_a_dry_plan_send(plan, hub, tmp_path):
    script = """if True:
        import os, urllib.request
        from huggingface_hub import hf_hub_download
        urllib.request.urlopen(os.environ["MOCK"] + "/log", b"")
        hf_hub_download("a/b", "large.bin")
        print("every step has run")
    """
    plan(script, "--network")
    assert ("POST", "/log", None) in hub.seen
    assert [file.read_text() for file in tmp_path.glob("cache/*/snapshots/*/*")] == ["large.bin"]
