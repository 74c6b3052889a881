"""A chat's images: from data URLs or the hosts that the operator lists, checked and measured."""

import asyncio
import binascii
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

import aiohttp
from yarl import URL

from kvbaton.core.errors import RequestError
from kvbaton.models.vision import SizeLimits, Vision
from kvbaton.multimodal.images import measure
from kvbaton.router.limits import MAX_REQUEST_BYTES
from kvbaton.router.workers import unlimited_memory
from kvbaton.text.chat import ImageInput
from kvbaton.wire.v1.node_pb2 import Image

FETCH_SECONDS = 10.0
REDIRECTS = 4
MAX_URL = 64 << 10


@dataclass(frozen=True)
class MediaConfig:
    hosts: Sequence[str] = ()
    max_num_images: int = 16
    size: SizeLimits | None = None


class LoadedImage(NamedTuple):
    image: Image
    text: str
    """What stands for it in the prompt."""


class RemoteImagesError(Exception):
    """The argument has the URLs that must be fetched first."""


class ImageReader:
    def __init__(self, vision: Vision | None, config: MediaConfig) -> None:
        self._vision = vision
        self._config = config
        self._limits = vision.limits(config.size or SizeLimits()) if vision else SizeLimits()

    def check(self, inputs: Sequence[ImageInput], fetched: Mapping[str, bytes]) -> None:
        if not self._vision:
            raise RequestError("the request has an image, but this model takes text only")
        limit = self._config.max_num_images
        if len(inputs) > limit:
            raise RequestError(f"the request has {len(inputs)} images; the limit is {limit}")
        urls = [url for url, _ in inputs if isinstance(url, str) and url[:5].lower() != "data:"]
        if any(len(url) > MAX_URL for url in urls):
            raise RequestError(f"an image's URL must begin with data:, or have at most {MAX_URL} characters")
        if urls and not fetched:
            raise RemoteImagesError(urls)

    def read(self, inputs: Sequence[ImageInput], fetched: Mapping[str, bytes]) -> list[LoadedImage]:
        """After `check`."""
        assert self._vision
        images = []
        room = MAX_REQUEST_BYTES
        for source, low_detail in inputs:
            if isinstance(source, str):
                source = fetched[source] if source in fetched else _from_data_url(source)
            if (room := room - len(source)) < 0:
                raise _too_large()
            with unlimited_memory():
                width, height = measure(source)
            plan = self._vision.plan(width, height, self._limits, low_detail=low_detail)
            images.append(LoadedImage(Image(data=source, edge=plan.edge, tiles=plan.tiles), plan.text))
        return images

    def expand_placeholders(self, text: str, images: Sequence[LoadedImage]) -> str:
        """A rendered chat, with each image's own text for its placeholder."""
        assert self._vision
        placeholder = self._vision.placeholder
        first, *others = text.split(placeholder)
        if len(others) != len(images):
            raise RequestError(
                f"the prompt has {placeholder} {len(others)} times for {len(images)} images; "
                "take it out of the text"
            )
        return first + "".join(each.text + after for each, after in zip(images, others, strict=True))


class ImageFetcher:
    def __init__(self, config: MediaConfig) -> None:
        self._config = config

    async def fetch(self, urls: Sequence[str]) -> dict[str, bytes]:
        files: dict[str, bytes] = {}
        for url in dict.fromkeys(urls):
            files[url] = await self._fetch(url, MAX_REQUEST_BYTES - sum(map(len, files.values())))
        return files

    async def _fetch(self, address: str, room: int) -> bytes:
        try:
            url = self._allowed(URL(address))
            async with asyncio.timeout(FETCH_SECONDS), aiohttp.ClientSession() as session:
                for _ in range(1 + REDIRECTS):
                    async with session.get(url, allow_redirects=False) as response:
                        if response.status == 200:
                            return await _body(response, room)
                        if response.status // 100 != 3 or "Location" not in response.headers:
                            raise RequestError(f"an image's URL answered with status {response.status}")
                        url = self._allowed(url.join(URL(response.headers["Location"])))
                raise RequestError(f"an image's URL redirects more than {REDIRECTS} times")
        except TimeoutError:
            raise RequestError(f"an image did not arrive within {FETCH_SECONDS:g} s") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise RequestError(f"an image's URL cannot be fetched ({type(error).__name__})") from None

    def _allowed(self, url: URL) -> URL:
        if url.scheme not in ("http", "https"):
            raise RequestError("an image's URL must begin with data:, http: or https:")
        if not {url.raw_host, f"{url.raw_host}:{url.port}"} & {host.lower() for host in self._config.hosts}:
            raise RequestError(
                f"images are not fetched from {url.raw_host!r:.100}; send a data URL, "
                "or have the host added to --allowed-media-domains"
            )
        return url


async def _body(response: aiohttp.ClientResponse, room: int) -> bytes:
    data = bytearray()
    async for part in response.content.iter_any():
        data += part
        if max(len(data), response.content_length or 0) > room:
            raise _too_large()
    return bytes(data)


def _from_data_url(url: str) -> bytes:
    """The type that it claims does not matter. Line breaks, the URL-safe alphabet and no padding all pass."""
    header, _, payload = url.partition(",")
    data = unquote_to_bytes(payload)
    if not header.lower().endswith(";base64"):
        return data
    try:
        return binascii.a2b_base64(data.translate(bytes.maketrans(b"-_", b"+/")) + b"==")
    except binascii.Error:
        raise RequestError("an image's data URL is not valid base64") from None


def _too_large() -> RequestError:
    return RequestError(
        f"the images are over the limit of {MAX_REQUEST_BYTES} bytes together; scale them down"
    )
