import dns.flags
import dns.message
import dns.name
import dns.rrset
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dnspath.resolver import message

names = st.lists(st.binary(min_size=1, max_size=20), max_size=5).map(lambda labels: dns.name.Name([*labels, b""]))
labels = st.lists(st.text("aZ0_-", min_size=1, max_size=40), min_size=1, max_size=5)
host_names = st.builds(lambda labels, end: ".".join(labels) + end, labels, st.sampled_from(("", ".")))


def response(name, addresses, rcode=0, ttl=30):
    reply = dns.message.make_response(dns.message.make_query(name, "A", id=7))
    reply.set_rcode(rcode)
    reply.answer.append(dns.rrset.from_text(name, ttl, "IN", "CNAME", "target.test."))
    for address in addresses:
        reply.answer.append(dns.rrset.from_text("target.test.", ttl, "IN", "AAAA" if ":" in address else "A", address))
    return reply.to_wire()


@given(host_names, st.integers(1, 65535), st.integers(0, 65535), st.sampled_from((0, 1200)))
def test_a_query_is_what_dnspython_builds(name, qtype, query_id, edns_size):
    edns = {"use_edns": 0, "payload": edns_size} if edns_size else {}
    built = message.build_query(query_id, message.encode_name(name), qtype, edns_size=edns_size)
    assert built == dns.message.make_query(name, qtype, id=query_id, **edns).to_wire()
    assert message.read_question(built) == (name.removesuffix("."), qtype)


@pytest.mark.parametrize("name", ["", "a..b", ".a", "a..", "a" * 64, ".".join(["a" * 50] * 5)])
def test_a_name_with_no_wire_form(name):
    assert message.encode_name(name) is None


@given(names, st.lists(st.ip_addresses(v=4).map(str) | st.just("2001:db8::1"), max_size=5), st.integers(0, 15))
def test_a_reply_reads_as_dnspython_wrote_it(name, addresses, rcode):
    reply = message.read_reply(response(name, addresses, rcode))
    assert (reply.id, reply.rcode, reply.truncated, reply.qtype) == (7, rcode, False, 1)
    assert reply.qname == name.to_text(omit_final_dot=True)
    assert (reply.answer_count, reply.addresses) == (len(addresses) + 1, tuple(addresses))
    assert {reply} == {message.read_reply(response(name, addresses, rcode, ttl=5))}


def test_a_reply_cut_anywhere_is_malformed_unless_it_says_so():
    whole = response("db.test.", ["192.0.2.1", "192.0.2.2"])
    assert [length for length in range(len(whole)) if message.read_reply(whole[:length])] == []
    flagged = whole[:2] + bytes([whole[2] | 2]) + whole[3:-1]
    assert message.read_reply(flagged).addresses == ("192.0.2.1",)


def test_a_bare_error_and_a_pointer_loop():
    assert message.read_reply(b"\0\7\x81\x85" + bytes(8))[2:6] == (5, False, "", 0)
    assert message.read_reply(b"\0\7\x81\x80\0\1" + bytes(6) + b"\xc0\x0c\0\1\0\1") is None


@given(st.binary(max_size=60))
def test_any_bytes_are_read_or_refused(body):
    data = b"\0\7\x81\x80\0\1\0\1\0\0\0\0" + body
    reply = message.read_reply(data)
    assert reply is None or (reply.qname, reply.qtype) == message.read_question(data)
