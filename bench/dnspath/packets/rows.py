"""What the matcher found, in the form that tables and manifests hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dnspath.packets.copies import Copies, Verdict
from dnspath.packets.exchange import OTHER_SERVERS, Loss
from dnspath.packets.text import address_text, question_text, split_endpoint

_NO_REPLY = Verdict("unknown", "no reply was seen; one capture cannot tell whether the query or the reply was lost")


def loss_row(loss: Loss, copies: Copies) -> dict[str, Any]:
    query, send, verdict, _ = loss
    client, port, transport = split_endpoint(query.client)
    qname, qtype = question_text(query.question)
    return {
        "time_us": send.sent_us,
        "client": address_text(client),
        "port": port,
        "server": address_text(query.server),
        "transport": transport,
        "id": query.id,
        "qname": qname,
        "qtype": qtype,
        **(verdict or (send.trail and copies.explain(send.trail)) or _NO_REPLY)._asdict(),
    }


def servers_text(by_server: Mapping[bytes, int]) -> dict[str, int]:
    busiest_first = sorted(by_server.items(), key=lambda item: -item[1])
    return {"others" if server == OTHER_SERVERS else address_text(server): count for server, count in busiest_first}
