"""`fedcore credentials`: make, add to and revoke from a credentials folder."""

from pathlib import Path

from fedcore.cli.plugins import command, parser_for
from fedcore.errors import InvalidInput
from fedcore_adapters.http.credentials import Credentials


def main(argv: list[str]) -> int:
    parser = parser_for(
        "credentials",
        "Make a certificate authority, the coordinator's certificate, and one bundle for each "
        "site. Run it again on the same folder to add, revoke or renew.",
    )
    parser.add_argument("folder", type=Path, metavar="DIR")
    for flag, text in {
        "--sites": "make a bundle for each",
        "--hosts": "every name and IP address that sites reach the coordinator by",
        "--revoke": "shut these sites out, even of a run that is under way",
    }.items():
        parser.add_argument(flag, nargs="+", action="extend", default=[], metavar="NAME", help=text)
    parser.add_argument("--renew-watch", action="store_true", help="replace the watch token")
    parser.add_argument("--days", type=int, default=825, help="how long certificates last (825)")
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
        local = credentials.issue(sites=arguments.sites, hosts=arguments.hosts, days=arguments.days)
        print(*(f"Wrote {path}" for path in local), sep="\n")
    if arguments.sites:
        print("Give each site its bundle by a safe way, and keep no copy. Then start with:")
        print(f"  {command('serve', '--credentials', arguments.folder)}")
    return 0
