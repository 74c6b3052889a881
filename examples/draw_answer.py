"""Asks where things are in a photo, and draws the answer on it.

kvbaton serve Qwen/Qwen3-VL-4B-Instruct
python examples/draw_answer.py photo.jpg "the cat" --shape bbox_2d --output found.png

Qwen's models are trained on the shapes point_2d and bbox_2d.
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
from kvbaton.vision.spatial import SCALE, SCHEMAS, read_answer, to_pixels

QUESTIONS = {
    "point_2d": "Locate {subject} with points, and report their coordinates in JSON format.",
    "bbox_2d": "Locate {subject}, and report the bbox coordinates in JSON format.",
}
OTHER_QUESTION = "Find {subject}. Answer with {shape} as JSON, in coordinates from 0 to {scale}."


def ask(url, photo, subject, shape):
    question = QUESTIONS.get(shape, OTHER_QUESTION).format(subject=subject, shape=shape, scale=SCALE)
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
    return read_answer(choice["message"]["content"])


def draw(image, found):
    pen, stroke = ImageDraw.Draw(image), max(2, image.width // 200)
    for each in found:
        points = to_pixels(each, *image.size)
        if len(points) == 1:
            pen.circle(points[0], 2 * stroke, "red")
        else:
            pen.line([*points, points[0]], "red", stroke)
        label = each.get("label", "")
        pen.text(points[0], label, "white", stroke_width=1, stroke_fill="black", font_size=6 * stroke)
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
