import os
import shutil
import socket
from uuid import uuid4

import fsspec
import pytest

from tests.core.catalog import hub_server
from tests.core.catalog.servers import ACCESS_KEY, HOST, SECRET_KEY, Server, run_seaweedfs


@pytest.fixture(autouse=True)
def _allow_only_loopback(monkeypatch, working_directory):
    """Fail a test in which a client looks up or connects to another host."""
    refused_hosts = []

    def guard_function(function, get_host):
        def call_function(*arguments, **options):
            if (host := get_host(*arguments)) != HOST:
                refused_hosts.append(host)
                raise OSError(f"host={host} is not {HOST}")
            return function(*arguments, **options)

        return call_function

    connect = guard_function(socket.socket.connect, lambda _, address: address[0])
    monkeypatch.setattr(socket.socket, "connect", connect)
    monkeypatch.setattr(socket, "getaddrinfo", guard_function(socket.getaddrinfo, lambda h, *_: h))
    yield
    assert not refused_hosts


@pytest.fixture
def switch_home(monkeypatch, working_directory):
    return lambda name: monkeypatch.setenv("PCP_HOME", str(working_directory / "homes" / name))


@pytest.fixture(scope="session")
def moto_server():
    from moto.moto_server.werkzeug_app import create_backend_app

    with Server(create_backend_app("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def seaweedfs_endpoint(tmp_path_factory):
    if shutil.which("weed") is None:
        pytest.skip("SeaweedFS is not installed")
    with run_seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as endpoint:
        yield endpoint


def create_bucket(monkeypatch, endpoint):
    """Point the S3 client to `endpoint` alone, and return the URL of a model in a new bucket."""
    for key in [key for key in os.environ if key.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(key)
    environment = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": HOST,
    }
    for key, value in environment.items():
        monkeypatch.setenv(key, value)
    # fsspec caches clients by their options, so these must tell the servers apart.
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    fsspec.filesystem("s3", use_listings_cache=False).mkdir(bucket := uuid4().hex)
    return f"s3://{bucket}/team/net"


@pytest.fixture
def s3_url(moto_server, monkeypatch):
    yield create_bucket(monkeypatch, moto_server.url)
    moto_server.hook = None


@pytest.fixture
def seaweedfs_url(seaweedfs_endpoint, monkeypatch):
    return create_bucket(monkeypatch, seaweedfs_endpoint)


@pytest.fixture
def hub_repositories(monkeypatch, working_directory):
    """Point huggingface_hub to a stand-in, and yield its repositories by id."""
    from huggingface_hub import HfFileSystem, constants

    repositories = {}
    with Server(hub_server.create_hub_app(repositories)) as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_TOKEN_PATH": str(working_directory / "no-token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_ETAG_TIMEOUT": 60,
            "HF_HUB_DOWNLOAD_TIMEOUT": 60,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
        }
        for key, value in settings.items():
            monkeypatch.setattr(constants, key, value)
        monkeypatch.setenv("HF_TOKEN", hub_server.TOKEN)
        monkeypatch.setenv("NO_PROXY", HOST)
        HfFileSystem.clear_instance_cache()
        yield repositories
        HfFileSystem.clear_instance_cache()


@pytest.fixture
def hub_url(hub_repositories):
    return "hf://team/net"


@pytest.fixture
def directory_url(working_directory):
    return str(working_directory / "shared" / "net")


@pytest.fixture(
    params=["directory", "s3", "hub", pytest.param("seaweedfs", marks=pytest.mark.slow)]
)
def url(request):
    """The URL of a model that does not exist yet, on each kind of storage."""
    return request.getfixturevalue(f"{request.param}_url")
