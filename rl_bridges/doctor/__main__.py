from rl_bridges.doctor.cli import main

raise SystemExit(main())
