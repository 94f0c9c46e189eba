import contextlib
import http.client

from serving import negation, serving, write_model

SITE = "https://app.example"
BODY = '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]}]}'


def ask(served, method, origin, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", served.endpoints.http_port)
    with contextlib.closing(connection):
        connection.request(method, "/v2/models/negate/infer", BODY, {"Origin": origin, **headers})
        reply = connection.getresponse()
        return reply.status, reply.headers["Access-Control-Allow-Origin"]


def test_it_is_off_by_default(served):
    assert ask(served, "OPTIONS", SITE) == (405, None) and ask(served, "POST", SITE) == (200, None)


def test_only_the_chosen_site_may_read_answers_and_errors(tmp_path):
    write_model(tmp_path, "negate", negation())
    with serving(tmp_path, cors_origin=[SITE + "/"], token="secret") as served:
        assert ask(served, "OPTIONS", SITE) == (200, SITE)
        assert ask(served, "POST", SITE) == (401, SITE)
        assert ask(served, "POST", SITE, Authorization="Bearer secret") == (200, SITE)
        assert ask(served, "OPTIONS", SITE + ".org") == (401, None)
