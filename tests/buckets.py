"""gs://tests, in an emulator of Cloud Storage on loopback."""

import json
import socketserver
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

from tests.helpers import ROOT, free_port


class Bucket:
    def __init__(self, port):
        address = f"127.0.0.1:{port}"
        self._url, self._open = f"http://{address}", build_opener(ProxyHandler({})).open
        # Google's libraries would otherwise look for credentials, and for a metadata server.
        self.env = {
            "STORAGE_EMULATOR_HOST": self._url,
            "TENSORSTORE_GCS_HTTP_URL": self._url,
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "NO_GCE_CHECK": "true",
            "CLOUDSDK_CONFIG": "/nonexistent",
            **{f"GCE_METADATA_{name}": address for name in ("HOST", "ROOT", "IP")},
        }

    def names(self):
        listing = json.load(self._open(f"{self._url}/storage/v1/b/tests/o"))
        return {item["name"] for item in listing.get("items", ())}

    def read(self, name):
        path = f"download/storage/v1/b/tests/o/{quote(name, safe='')}?alt=media"
        return self._open(f"{self._url}/{path}").read()

    def write(self, name, contents):
        path = f"upload/storage/v1/b/tests/o?uploadType=media&name={quote(name, safe='')}"
        headers = {"Content-Type": "application/octet-stream"}
        self._open(Request(f"{self._url}/{path}", contents, headers)).close()


@contextmanager
def emulated_bucket():
    bucket = Bucket(port := free_port())
    command = [sys.executable, "-m", "tests.buckets", str(port)]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                with suppress(OSError):
                    bucket.names()
                    break
                time.sleep(0.05)
            yield bucket
        finally:
            server.kill()


def serve(port):
    from gcp_storage_emulator.handlers import objects

    def download(request, response, storage, *rest, usual=objects.download):
        """With the header that TensorStore needs, which the emulator leaves out."""
        usual(request, response, storage, *rest)
        if response.status < 300:
            stored = storage.get_file_obj(*map(request.params.get, ("bucket_name", "object_id")))
            response["x-goog-generation"] = stored["generation"]

    objects.download, socketserver.TCPServer.request_queue_size = download, 256
    from gcp_storage_emulator.server import create_server

    create_server("127.0.0.1", port, in_memory=True, default_bucket="tests").start()
    time.sleep(3600)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
