// The same as lookup.c, with Go's own resolver.
package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"
)

func lookup(name, kind string) (addresses []net.IP, err error) {
	resolver, ctx := net.Resolver{PreferGo: true}, context.Background()
	switch kind {
	case "15":
		_, err = resolver.LookupMX(ctx, name)
	case "16":
		_, err = resolver.LookupTXT(ctx, name)
	case "33":
		_, _, err = resolver.LookupSRV(ctx, "", "", name)
	default:
		addresses, err = resolver.LookupIP(ctx, map[string]string{"0": "ip", "1": "ip4", "28": "ip6"}[kind], name)
	}
	return
}

func status(err error) string {
	var failure *net.DNSError
	switch {
	case err == nil:
		return "ok"
	case !errors.As(err, &failure) || failure.IsNotFound:
		return "notfound"
	case failure.IsTimeout:
		return "timeout"
	case failure.IsTemporary:
		return "again"
	}
	return "error"
}

func main() {
	for i := 1; i+1 < len(os.Args); i += 2 {
		start := time.Now()
		addresses, err := lookup(os.Args[i], os.Args[i+1])
		fmt.Print(status(err), " ", time.Since(start).Seconds())
		for _, address := range addresses {
			fmt.Print(" ", address)
		}
		fmt.Println()
	}
}
