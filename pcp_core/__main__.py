import sys

# `python -m` puts the working directory first, where a downloaded file could shadow a library.
if __name__ == "__main__" and not sys.flags.safe_path:
    del sys.path[0]

from pcp_core.cli import main

if __name__ == "__main__":
    main()
