"""`fedcore credentials`: make, add to and revoke from a credentials folder."""

from pathlib import Path

from fedcore.cli.plugins import command, parser_for
from fedcore.errors import InvalidInput
from fedcore_adapters.http.credentials import Credentials

_ABOUT = """
Make a certificate authority, the coordinator's certificate, and a bundle for each site. Run it
again on the same folder to add sites, certify other hosts, revoke or renew.

  fedcore credentials keys --sites north south --hosts fl.example.org
  fedcore credentials keys --revoke north --sites north   # for a lost bundle
"""
_DETAILS = """
Who gets each part of the folder:

  authority.pem    no one: it signs certificates, so keep it offline
  coordinator/     the coordinator: its key and the digests of all tokens
  sites/NAME.pem   that site: its token, its certificate and the authority
  watch.token      whoever may watch the dashboard

The bundles and watch.token hold tokens in the clear, so hand them over safely and keep no copy. A
running coordinator that reads this folder follows a change of tokens within a second. Certificates
cannot be revoked: if authority.pem or the coordinator's key leaks, make a new folder and hand out
new bundles.
"""


def main(argv: list[str]) -> int:
    parser = parser_for("credentials", _ABOUT, _DETAILS)
    parser.add_argument("folder", type=Path, metavar="DIR", help="the folder, which may be new")
    for flag, text in {
        "--sites": "make a bundle for each of these sites",
        "--hosts": "every name and IP address by which sites reach the coordinator, in place of "
        "any given before; loopback is always included",
        "--revoke": "shut these sites out, even of a run that is under way",
    }.items():
        parser.add_argument(flag, nargs="+", action="extend", default=[], metavar="NAME", help=text)
    parser.add_argument("--renew-watch", action="store_true", help="replace the watch token")
    parser.add_argument(
        "--days",
        type=int,
        default=825,
        metavar="N",
        help="how long new certificates last (default: 825)",
    )
    arguments = parser.parse_args(argv)
    if not (arguments.sites or arguments.hosts or arguments.revoke or arguments.renew_watch):
        raise InvalidInput("Say what to make, such as: --sites north south --hosts fl.example.org")

    credentials = Credentials(arguments.folder)
    if arguments.revoke:
        credentials.revoke(*arguments.revoke)
        print(f"Revoked {', '.join(arguments.revoke)}.")
    if arguments.renew_watch:
        credentials.renew_watch_token()
        print(f"Wrote {credentials.watch_token}")
    if arguments.sites or arguments.hosts:
        written = credentials.issue(
            sites=arguments.sites, hosts=arguments.hosts, days=arguments.days
        )
        print(*(f"Wrote {path}" for path in written), sep="\n")
    if arguments.sites:
        print("Hand each site its bundle safely, and keep no copy. Then start with:")
        print(f"  {command('serve', '--credentials', arguments.folder)}")
    return 0
