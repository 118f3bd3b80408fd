"""The stand-in's own reading and writing of messages, against dnspython's."""

import contextlib

import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.rrset
from hypothesis import given
from hypothesis import strategies as st

from dnspath.servers.embedded import wire

names = st.lists(st.binary(min_size=1, max_size=40), max_size=5).map(lambda labels: dns.name.Name([*labels, b""]))
payloads = st.sampled_from([None, 100, 512, 1232, 4096])


@given(names, st.integers(1, 65535), payloads)
def test_a_query_is_read_as_dnspython_wrote_it(name, record_type, payload):
    message = dns.message.make_query(name, record_type, use_edns=bool(payload), payload=payload)
    query = wire.read_query(message.to_wire())
    assert (query.id, query.name, query.type, query.edns_bytes) == (
        message.id,
        name.to_digestable(),
        record_type,
        payload,
    )


@given(names, st.lists(st.ip_addresses(v=4), min_size=1, max_size=90, unique=True), payloads, st.booleans())
def test_an_answer_survives_the_cache_or_is_truncated(name, addresses, payload, tcp):
    message = dns.message.make_query(name, "A", use_edns=bool(payload), payload=payload)
    original = dns.message.make_response(dns.message.make_query(name, "A", use_edns=True))
    original.answer = [
        dns.rrset.from_text(name, 50, "IN", "CNAME", "target.example."),
        dns.rrset.from_text_list("target.example.", 20, "IN", "A", list(map(str, addresses))),
    ]
    query = wire.read_query(message.to_wire())
    answer = wire.read_answer(original.to_wire(max_size=65535), query.question)
    sent = wire.write_response(query, answer.aged(30, 3), tcp=tcp)
    response = dns.message.from_wire(sent)
    room = 65535 if tcp else min(max(payload or 0, 512), 1232)
    fits = len(original.to_wire(max_size=65535)) - (0 if payload else 11) <= room

    assert answer.lifetime_s == 20 and message.is_response(response) and len(sent) <= room
    assert (response.edns == 0) == bool(payload)
    assert bool(response.flags & dns.flags.TC) != fits
    assert response.answer == (original.answer if fits else [])
    assert [rrset.ttl for rrset in response.answer] == ([27, 17] if fits else [])


def test_a_negative_answer_lives_by_its_soa_and_not_without_one():
    message = dns.message.make_query("gone.example", "A")
    question, response = wire.read_query(message.to_wire()).question, dns.message.make_response(message)
    response.set_rcode(dns.rcode.NXDOMAIN)
    assert wire.read_answer(response.to_wire(), question).lifetime_s == 0
    response.authority = [dns.rrset.from_text("example.", 90, "IN", "SOA", "a. b. 1 2 3 4 7")]
    assert wire.read_answer(response.to_wire(), question).lifetime_s == 7


@given(st.data())
def test_a_damaged_message_is_read_or_called_malformed(source):
    message = dns.message.make_query("a.example", "A", use_edns=True)
    response = dns.message.make_response(message)
    response.answer = [dns.rrset.from_text("a.example.", 5, "IN", "A", "192.0.2.1")]
    damaged = bytearray(response.to_wire())
    for _ in range(3):
        damaged[source.draw(st.integers(0, len(damaged) - 1))] = source.draw(st.integers(0, 255))
    damaged = bytes(damaged[: source.draw(st.integers(0, len(damaged) + 40))])
    with contextlib.suppress(wire.Malformed):
        assert wire.parents(wire.read_query(damaged).name)[-1] == b"\0"
    with contextlib.suppress(wire.Malformed):
        answer = wire.read_answer(damaged, wire.read_query(message.to_wire()).question)
        assert len(answer.aged(1, 0).records) == len(answer.records)


@given(st.lists(st.binary(max_size=30), max_size=6), st.integers(1, 9))
def test_a_tcp_stream_gives_its_messages_however_it_is_cut(messages, step):
    whole, stream, taken = b"".join(map(wire.framed, messages)), bytearray(), []
    for at in range(0, len(whole), step):
        stream += whole[at : at + step]
        taken += wire.take_messages(stream)
    assert taken == messages and not stream
