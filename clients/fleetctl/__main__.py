from fleetctl.main import main

raise SystemExit(main())
