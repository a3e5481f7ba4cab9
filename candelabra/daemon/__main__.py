from candelabra.daemon.main import main

main()
