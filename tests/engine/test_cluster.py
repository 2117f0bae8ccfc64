import socket

import pytest

from cxrflow.engine.cluster import connection
from cxrflow.errors import CxrflowError


@pytest.mark.parametrize(
    ("form", "message"),
    [("127.0.0.1:{}", "No Ray cluster answers"), ("http://127.0.0.1:{}", "is a URL")],
)
def test_an_unusable_address_is_refused_with_the_fix(monkeypatch, form, message):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", form.format(deaf.getsockname()[1]))
        with pytest.raises(CxrflowError, match=f"{message}.*HOST:PORT"), connection.connected():
            pass
