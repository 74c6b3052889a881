"""Asks where things are in a photo, and draws the answer on it.

kvbaton serve HuggingFaceTB/SmolVLM-256M-Instruct
python examples/draw_answer.py photo.jpg "the cat" --shape boxes --output found.png
"""

import argparse
import base64
import json
import sys
import urllib.error
import urllib.request
from pathlib import Path

from PIL import ImageDraw

from kvbaton.vision.images import decode
from kvbaton.vision.spatial import SCALE, SCHEMAS


def ask(url, photo, subject, shape):
    question = f"Find {subject}. Answer with {shape} as JSON, in coordinates from 0 to {SCALE}."
    image = {"url": f"data:;base64,{base64.b64encode(photo).decode()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": content}], "structured_outputs": {"spatial": shape}}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body | {"temperature": 0}).encode()
    )
    try:
        with urllib.request.urlopen(request) as response:
            [choice] = json.load(response)["choices"]
    except urllib.error.HTTPError as error:
        sys.exit(json.load(error)["error"]["message"])
    if choice["finish_reason"] != "stop":
        sys.exit("the answer did not fit in the model's context")
    return json.loads(choice["message"]["content"])


def draw(image, found):
    pen, stroke = ImageDraw.Draw(image), max(2, image.width // 200)

    def place(x, y):
        return x * image.width / SCALE, y * image.height / SCALE

    for each in found:
        if "point" in each:
            points = [place(*each["point"])]
            pen.circle(points[0], 2 * stroke, "red")
        else:
            left, top, right, bottom = each.get("box", [0] * 4)
            corners = each.get("outline") or [(left, top), (right, top), (right, bottom), (left, bottom)]
            points = [place(*corner) for corner in corners]
            pen.line([*points, points[0]], "red", stroke)
        pen.text(points[0], each["label"], "white", stroke_width=1, stroke_fill="black", font_size=6 * stroke)
    return image


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photo", type=Path)
    parser.add_argument("subject")
    parser.add_argument("--shape", choices=SCHEMAS, default="boxes")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--output", type=Path, default=Path("found.png"))
    given = parser.parse_args()
    answer = ask(given.url, data := given.photo.read_bytes(), given.subject, given.shape)
    print(json.dumps(answer))
    draw(decode(data), answer).save(given.output)
