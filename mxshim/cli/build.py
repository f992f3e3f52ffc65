"""Compile C++ sources into an operator library."""

import argparse

from mxshim.builder.compiler import build
from mxshim.builder.versions import ABIS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Arguments after -- go to the compiler, which is $CXX or else c++."
    parser.add_argument("sources", nargs="+", metavar="SOURCE")
    parser.add_argument("-o", "--output", required=True, metavar="LIB", help="the .so to write")
    parser.add_argument("--abi", type=int, choices=ABIS, help="default: the SDK's, or else 11")
    parser.add_argument(
        "--sdk",
        metavar="DIR",
        help="an unpacked MXNet wheel or source tree (default: fetched once with pip)",
    )


def run(arguments: argparse.Namespace) -> None:
    sources, output, flags = arguments.sources, arguments.output, arguments.passed_on
    print(build(sources, output, abi=arguments.abi, sdk=arguments.sdk, flags=flags))
