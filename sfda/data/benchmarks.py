"""The standard data sets: where each is published, and how it unpacks."""

import re
from typing import NamedTuple


class Benchmark(NamedTuple):
    title: str
    spelling: str  # A pattern for its name in a path or a class order.
    address: str
    layout: str
    domains: tuple[str, ...] = ()


BENCHMARKS = (
    Benchmark(
        "VisDA-2017",
        "visda",
        "http://csr.bu.edu/ftp/visda17/clf/{train,validation,test}.tar",
        "{train,validation}/CLASS/IMAGE and test/trunkNN/IMAGE",
        ("train", "validation", "test"),
    ),
    Benchmark(
        "Office-Home",
        "office.?home",
        "https://www.hemanthdv.org/officeHomeDataset.html",
        "{Art,Clipart,Product,Real World}/CLASS/IMAGE",
        ("Art", "Clipart", "Product", "Real World"),
    ),
    Benchmark(
        "Office-31",
        "office.?31",
        "https://faculty.cc.gatech.edu/~judy/domainadapt/",
        "{amazon,dslr,webcam}/images/CLASS/IMAGE",
        ("amazon", "dslr", "webcam"),
    ),
    Benchmark(
        "DomainNet",
        "domain.?net",
        "http://ai.bu.edu/M3SDA/ (the cleaned version)",
        "{clipart,infograph,painting,quickdraw,real,sketch}/CLASS/IMAGE",
        ("clipart", "infograph", "painting", "quickdraw", "real", "sketch"),
    ),
    Benchmark(
        "PACS",
        r"(?<![a-z])pacs(?![a-z])",
        "https://drive.google.com/uc?id=1JFr8f805nMUelQWWmfnJR3y4_SYoN5Pd (DomainBed's copy)",
        "kfold/{art_painting,cartoon,photo,sketch}/CLASS/IMAGE",
        ("art_painting", "cartoon", "photo", "sketch"),
    ),
    Benchmark(
        "CIFAR-100-C",
        "cifar.?100.?c",
        "https://zenodo.org/records/3555552",
        "CIFAR-100-C/CORRUPTION.npy beside labels.npy",
    ),
    Benchmark(
        "CIFAR-10-C",
        "cifar.?10.?c",
        "https://zenodo.org/records/2535967",
        "CIFAR-10-C/CORRUPTION.npy beside labels.npy",
    ),
)


def where_to_get(text: str) -> str:
    """A sentence to end a message with, if ``text`` mentions a standard data set."""
    for known in BENCHMARKS:
        if re.search(known.spelling, text, re.IGNORECASE):
            return f" Get {known.title} from {known.address}; it unpacks to {known.layout}."
    return ""


def is_visda_test(folders: set[str | None]) -> bool:
    """Its folders are shards, not classes."""
    return all(re.fullmatch(r"trunk\d\d", folder or "") for folder in folders)
