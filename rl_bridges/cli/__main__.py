from rl_bridges.cli.main import main

raise SystemExit(main())
