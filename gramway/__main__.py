from gramway._cli import main

main()
