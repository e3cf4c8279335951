"""Batch files: requests to put in one, and the part of an output that two runs share."""

import json


def request_lines(count):
    lines = []
    for number in range(count):
        text, body = f"the fox é\u2028{number}", {"seed": number, "max_tokens": 5, "n": 2}
        body |= (
            {"messages": [{"role": "user", "content": text}]} if number % 2 else {"prompt": text}
        )
        url = "/v1/chat/completions" if number % 2 else "/v1/completions"
        request = {"custom_id": f"r{number}", "method": "POST", "url": url, "body": body}
        lines.append(json.dumps(request, ensure_ascii=False))
    return lines


def replies(path):
    records = [json.loads(line) for line in path.read_bytes().splitlines()]
    return [
        (record["custom_id"], record["error"] or record["response"]["body"]["choices"])
        for record in sorted(records, key=lambda record: record["line"])
    ]
